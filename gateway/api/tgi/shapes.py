"""The JSON that `/generate` returns. mypy checks the code against it, and `/docs` shows it."""

from typing import NotRequired

from typing_extensions import TypedDict

from gateway.api.common.errors import Error
from gateway.request import FinishReason


class TgiToken(TypedDict):
    """A generated token.

    `text` is the text that became safe to send with it, which may include text held back earlier.
    """

    id: int
    text: str
    logprob: float | None
    special: bool


class PrefillToken(TypedDict):
    """A token of the prompt. The first has no log probability."""

    id: int
    text: str
    logprob: float | None


class Details(TypedDict):
    """How a generation ended, with its token counts."""

    finish_reason: FinishReason
    matched_stop: str | list[int] | None
    generated_tokens: int
    input_length: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[TgiToken]
    top_tokens: NotRequired[list[list[TgiToken]]]


class Generated(TypedDict):
    """The result of one generation."""

    generated_text: str
    details: Details


class Results(TypedDict):
    """The results of a batch, in the order of `requests`."""

    results: list[Generated | Error]


class Event(TypedDict):
    """One streamed token. Only a generation's last event has `generated_text` and `details`."""

    index: int
    token: TgiToken
    generated_text: str | None
    details: Details | None
    top_tokens: NotRequired[list[TgiToken]]
    request: NotRequired[int]
