"""What a backend that tokenizes for itself can tell only by answering a request."""

from typing import NamedTuple

from gateway.request import Ids


class Facts(NamedTuple):
    """What one load of a model has shown. The defaults are for a backend that has told nothing."""

    context_size: int | None = None
    # How many tokens are known to fit: the context size, or the length of a prompt that was taken.
    room: int = 0
    prefix: Ids | None = None  # The tokens, such as a BOS, that the backend puts before a text.
