"""What a stream gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from gateway.errors import GatewayError
from gateway.request import FinishReason, Ids

Stop = str | Ids
NO_ID = -1


@dataclass(slots=True)
class Token:
    """A token, with the text that it releases: perhaps none, perhaps that of earlier tokens."""

    id: int
    text: str
    logprob: float | None = None
    special: bool = False
    reasoning: str = ""


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    text: str
    generated_tokens: int
    matched_stop: Stop | None
    prompt_tokens: int
    reasoning_tokens: int = 0


class StopOverrun(GatewayError):
    """The backend generated past a stop that it was told. `finish` is how it should have ended."""

    code = "stop_overrun"

    def __init__(self, stop: Stop, stray_ids: Sequence[int], finish: Finish) -> None:
        self.stop, self.stray_ids, self.finish = stop, list(stray_ids), finish
        named = repr(stop) if isinstance(stop, str) else list(stop)
        super().__init__(
            f"The backend generated ids {self.stray_ids[:16]} after the stop {named}, which it was "
            "told to end on. The text before the stop is whole. "
            "Check that the backend obeys stop_words_list."
        )


class Next(Enum):
    """What the caller should do about the backend."""

    GO_ON = auto()
    WAIT = auto()  # It should end now. If it stays silent, give up with `feed([], final=True)`.
    CANCEL = auto()  # The stream has ended, but the backend has not.
    DONE = auto()


@dataclass(slots=True)
class Step:
    tokens: list[Token]
    next: Next = Next.GO_ON
    ending: Finish | StopOverrun | None = None
