"""A request as it is behind the context: checked, with its defaults filled in."""

import json
from dataclasses import dataclass
from typing import Literal, Self

Ids = tuple[int, ...]
FinishReason = Literal["length", "eos_token", "stop_sequence"]
GrammarKind = Literal["json", "json_schema", "regex", "ebnf"]
ThinkingMode = Literal["may_open", "open"]  # The prompt has opened the tag, or the model may.


def mark(number: int) -> str:
    """One of the characters that Unicode keeps for a program's own use, and out of all text."""
    return chr(0xFDD0 + number)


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
    end_id: int | None = None  # It goes before the tokenizer's end ids.
    # Text in <think> tags is then a token's `reasoning`, where no stop matches.
    thinking: ThinkingMode | None = None
    # Special tokens that must keep their place in the text, where the nth of them is `mark(n)`.
    marked_ids: Ids = ()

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


@dataclass(frozen=True, slots=True)
class Grammar:
    """As backends take it. `json` is any JSON, and has no text; `ebnf` is GBNF."""

    kind: GrammarKind
    text: str = ""

    @classmethod
    def of_choices(cls, choices: list[str]) -> Self:
        literals = json.dumps(choices, ensure_ascii=False, separators=(" | ", ""))[1:-1]
        return cls("ebnf", f"root ::= {literals}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    prompt_ids: Ids
    prompt_text: str | None  # What a backend's own tokenizer turns into those ids, if anything.
    rules: Rules
    sampling: Sampling | None = None  # None is greedy.
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    bad_words: tuple[str, ...] = ()
    logprobs: bool = False
    grammar: Grammar | None = None
