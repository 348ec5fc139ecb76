"""The `Guide` class, which tracks which tokens a grammar allows next."""

import json
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, Self, TypeVar

from llguidance import LLMatcher, LLTokenizer

from gateway.grammar.compiling import GuideError, check, compile_matcher
from gateway.guides.instructions import Generate, Write
from gateway.guides.vocabulary import vocabulary_of
from gateway.request import Grammar

G = TypeVar("G", bound="Guide")


class IllegalToken(GuideError):
    """Raised for a token that the grammar does not allow next. The guide keeps its position."""


class Guide:
    """One sequence's position in a grammar. Compile a guide once, and `copy` it per sequence."""

    @classmethod
    def from_regex(cls, pattern: str, tokenizer: Any) -> Self:
        """Compile a guide that constrains the whole output to match a regex."""
        return compile_guide(cls, Grammar("regex", pattern), tokenizer)

    @classmethod
    def from_json_schema(cls, schema: dict[str, Any] | str, tokenizer: Any) -> Self:
        """Compile a guide that constrains the output to a JSON schema, given as a dict or text."""
        if not isinstance(schema, dict | str):
            raise TypeError("Give the schema as a dict or as JSON, as from model_json_schema().")
        text = schema if isinstance(schema, str) else json.dumps(schema)
        return compile_guide(cls, Grammar("json_schema", text), tokenizer)

    @classmethod
    def from_choices(cls, choices: Iterable[str], tokenizer: Any) -> Self:
        """Compile a guide that constrains the output to be exactly one of `choices`."""
        listed = [] if isinstance(choices, str) else list(choices)
        if not listed or not all(isinstance(choice, str) for choice in listed):
            raise GuideError("choices must be a list of one or more strings")
        return compile_guide(cls, Grammar.of_choices(listed), tokenizer)

    @classmethod
    def from_ebnf(cls, grammar: str, tokenizer: Any) -> Self:
        """Compile a guide that constrains the output to a GBNF grammar, from its rule `root`."""
        return compile_guide(cls, Grammar("ebnf", grammar), tokenizer)

    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer, token_ids: list[int]) -> None:
        self._vocabulary, self.eos_token_id = vocabulary, vocabulary.eos_token
        self._matcher = matcher  # The matcher has consumed `_token_ids`, except for a final EOS.
        self._token_ids = token_ids

    def copy(self) -> Self:
        """Copy the guide at its position in the grammar. The copy advances independently."""
        return type(self)(self._matcher.deep_copy(), self._vocabulary, list(self._token_ids))

    def advance(self, token_ids: Iterable[int]) -> None:
        """Move past tokens in the grammar, or raise `IllegalToken`. Ids after EOS are ignored."""
        ids = [] if self._has_ended() else self._through_eos(token_ids)
        if not ids:
            return
        # Stop before a token id outside the vocabulary, which would break the matcher permanently.
        known = takewhile(lambda i: 0 <= i < self._vocabulary.vocab_size, self._text_ids(ids))
        taken = self._matcher.try_consume_tokens(list(known))
        check(self._matcher)
        rest = ids[taken:]
        if rest and not (rest == [self.eos_token_id] and self._matcher.is_accepting()):
            self._matcher.rollback(taken)
            position = len(self._token_ids) + taken
            raise IllegalToken(f"the grammar does not allow token {rest[0]} at position {position}")
        self._token_ids += ids

    def move_to(self, generated_ids: Iterable[int]) -> None:
        """Set the guide's position to just after `generated_ids`, rolling back if necessary."""
        ids, taken = self._through_eos(generated_ids), self._token_ids
        shared = min(len(ids), len(taken))
        if ids[:shared] != taken[:shared]:
            shared = next(n for n in range(shared) if ids[n] != taken[n])
        if shared < len(taken):
            self._matcher.rollback(len(self._text_ids(taken[shared:])))
            del taken[shared:]
        self.advance(ids[shared:])

    def next_instruction(self) -> Write | Generate:
        """The tokens that the grammar forces next as a `Write`, or those it allows as a `Generate`.

        A complete text gives `Write([EOS])`. After EOS, only EOS is allowed, and nothing is forced.
        """
        if self._has_ended():
            return Generate((1 << self.eos_token_id).to_bytes(self.eos_token_id // 8 + 1, "little"))
        if forced := self._matcher.compute_ff_tokens():
            return Write(forced)
        bitmask = self._matcher.compute_bitmask()
        check(self._matcher)
        bits = int.from_bytes(bitmask, "little")
        return Write([bits.bit_length() - 1]) if bits.bit_count() == 1 else Generate(bitmask)

    def _has_ended(self) -> bool:
        return self._token_ids[-1:] == [self.eos_token_id]

    def _through_eos(self, token_ids: Any) -> list[int]:
        ids = list(map(int, token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids))
        return ids[: ids.index(self.eos_token_id) + 1] if self.eos_token_id in ids else ids

    def _text_ids(self, ids: list[int]) -> list[int]:
        return ids[:-1] if ids[-1:] == [self.eos_token_id] else ids


def compile_guide(guide_type: type[G], grammar: Grammar, tokenizer: Any) -> G:
    """Compile any kind of grammar into a guide, for a transformers tokenizer's vocabulary."""
    vocabulary = vocabulary_of(tokenizer)
    return guide_type(compile_matcher(grammar, vocabulary), vocabulary, [])
