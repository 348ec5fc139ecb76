"""`Update`, which carries all of a generation's results: tokens, scores and the ending."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from gateway.chat.reply.parts import Part
from gateway.errors import GatewayError
from gateway.request import TokenScore
from gateway.stream import Finish, Token

Ending = Finish | GatewayError


@dataclass(slots=True)
class Update:
    """One step of a generation: the prompt's scores, a token, or the ending.

    The scores come first, if they were asked for. Exactly one update has an `ending`, and it is the
    last. For a prompt that is not a chat, the update with a `Finish` has the last token too.
    """

    token: Token | None = None
    # In a chat, the text, reasoning and tool calls that `token` completed.
    parts: Sequence[Part] = ()
    generated_tokens: int = 0  # The reply's token count when this update was made.
    ending: Ending | None = None
    # The score of each prompt token but the first, which nothing predicts.
    prompt_scores: Sequence[TokenScore] = ()
    embedding: NDArray[Any] | None = None


OnUpdate = Callable[[Update], None]
