"""A request as it is behind the door: checked, with its defaults filled in."""

from dataclasses import dataclass
from typing import Literal

Ids = tuple[int, ...]
FinishReason = Literal["length", "eos_token", "stop_sequence"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """When one stream ends, and what its text shows."""

    max_new_tokens: int
    min_new_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_sequences: tuple[Ids, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise ValueError("max_new_tokens must be at least 1")
        if isinstance(self.stop, str):  # It would pass for one stop a character.
            raise TypeError(f"stop must be a tuple of strings, such as ({self.stop!r},)")


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    seed: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    prompt_ids: Ids
    rules: Rules
    sampling: Sampling | None = None  # None is greedy.
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    bad_words: tuple[str, ...] = ()
    logprobs: bool = False
