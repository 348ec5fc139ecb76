"""The values that a `Stream` returns: tokens, endings, and what to do about the backend."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from gateway.errors import GatewayError
from gateway.request import FinishReason, Ids, TopLogprobs

Stop = str | Ids
NO_ID = -1  # The id of text that belongs to no known token, such as a text backend's output.


@dataclass(frozen=True, slots=True)
class Marker:
    """A special token that delimits tool calls, such as `[TOOL_CALLS]`.

    A marker travels beside the text and not inside it, so a parser can tell it from ordinary tokens
    that spell the same characters. A backend that returns no token ids cannot show that difference.
    """

    token_id: int
    spelling: str


# Tool-call marker tokens, each with its position as an index into a token's text.
PlacedMarkers = tuple[tuple[int, Marker], ...]


@dataclass(slots=True)
class Token:
    """A generated token, with the text that became safe to send when it arrived.

    `text` is empty while text is held back, and includes earlier tokens' text on its release.
    """

    id: int
    text: str
    logprob: float | None = None
    special: bool = False
    reasoning: str = ""
    markers: PlacedMarkers = ()
    top_logprobs: TopLogprobs = ()
    # Whether any of this token's own bytes belong to the reasoning or to a reasoning tag.
    is_reasoning: bool = False

    def segments(self) -> Iterator[str | Marker]:
        """This token's text and its tool-call markers, interleaved in the order generated."""
        start = 0
        for position, marker in self.markers:
            if start < position:
                yield self.text[start:position]
            yield marker
            start = position
        if start < len(self.text):
            yield self.text[start:]


@dataclass(frozen=True, slots=True)
class Finish:
    """The normal ending of a stream: why it ended, its whole text, and its token counts."""

    reason: FinishReason
    text: str
    generated_tokens: int
    matched_stop: Stop | None
    prompt_tokens: int
    reasoning_tokens: int = 0
    ended_in_reasoning: bool = False  # Whether the reasoning's closing tag never came.
    cached_tokens: int | None = None  # How much of the prompt was in the KV cache, if reported.
    end_id: int | None = None  # The EOS token that ended the text, if one did.


class StopOverrun(GatewayError):
    """The backend kept generating after a stop word that it had been sent.

    `finish` is the ending that the stream would have had if the backend had obeyed.
    """

    code = "stop_overrun"

    def __init__(self, stop: Stop, stray_ids: Sequence[int], finish: Finish) -> None:
        self.stop, self.stray_ids, self.finish = stop, list(stray_ids), finish
        named = repr(stop) if isinstance(stop, str) else list(stop)
        super().__init__(
            f"The backend generated ids {self.stray_ids[:16]} after the stop {named}, which it was "
            "told to end on. The text before the stop is complete. "
            "Check that the backend obeys stop_words_list."
        )


class Next(Enum):
    """What the caller of `Stream.feed` should do next with its backend request."""

    GO_ON = auto()  # The stream is still running, so pass the next response to `feed`.
    # A stop word matched, so the backend should end now. If no further response comes, finish the
    # stream with `feed([], final=True)`.
    WAIT = auto()
    CANCEL = auto()  # The stream has ended but the backend has not, so cancel its request.
    DONE = auto()  # The stream and the backend have both ended.


@dataclass(slots=True)
class Step:
    """The result of feeding one backend response. Only a stream's last step has an `ending`."""

    tokens: list[Token]
    next: Next = Next.GO_ON
    ending: Finish | StopOverrun | None = None
