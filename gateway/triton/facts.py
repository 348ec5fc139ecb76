"""What the gateway learns about a text backend only by sending it test requests."""

from typing import NamedTuple

from gateway.request import Ids


class Facts(NamedTuple):
    """A loaded model's context size and prompt prefix, as measured. The defaults mean unknown."""

    context_size: int | None = None
    # How many tokens are known to fit the context: its size, or the length of an accepted prompt.
    room: int = 0
    prefix: Ids | None = None  # The tokens, such as a BOS, that the backend puts before a text.
