"""Building the prompt for a later backend request of one chat reply.

Some replies take several requests, such as free reasoning and then a structured answer. Each later
prompt is the chat's prompt followed by the reply so far.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, groupby
from os.path import commonprefix
from typing import Self

from gateway.chat.reply.parser import ReplyParser
from gateway.request import GenerateRequest, ReasoningTags, ThinkingMode
from gateway.stream.events import NO_ID, Marker, Token
from gateway.tokenizer import Tokenizer
from gateway.tokenizer.escaping import Spellings


@dataclass(frozen=True)
class Continuation:
    """A prompt as token ids and as text, and whether it ends before, in or after the reasoning."""

    tokenizer: Tokenizer
    tags: ReasoningTags
    protected_tokens: Spellings  # The special tokens to escape in the model's earlier output.
    ids: Sequence[int]
    text: str | None
    thinking: ThinkingMode | None

    @classmethod
    def of(
        cls, request: GenerateRequest, tokenizer: Tokenizer, protected_tokens: Spellings
    ) -> Self:
        rules, ids, text = request.rules, request.prompt_ids, request.prompt_text
        return cls(tokenizer, rules.reasoning_tags, protected_tokens, ids, text, rules.thinking)

    def after_reasoning(self, thought: str, generated: Sequence[int], *, is_cut: bool) -> Self:
        """The prompt extended by the model's reasoning and a closing reasoning tag.

        `generated` has the reasoning's token ids, if known. `is_cut` says that the model did not
        write the closing tag itself.
        """
        closing = ("\n" if is_cut else "") + self.tags.close + self.tags.after_close
        text = self._opening + self.protected_tokens.escape(thought) + closing
        known = [token_id for token_id in generated if token_id != NO_ID]
        ids = self._closed_ids(known, closing, is_cut) if thought and known else None
        return self._extended(text, self._past_reasoning, ids)

    def after_answer(self, tokens: Sequence[Token]) -> Self:
        """The prompt extended by these tokens' answer, without their reasoning."""
        text = ""
        for is_text, run in groupby(chain(*map(Token.segments, tokens)), lambda s: type(s) is str):
            joined = "".join(s.spelling if isinstance(s, Marker) else s for s in run)
            text += self.protected_tokens.escape(joined) if is_text else joined
        return self._extended(text, "answering" if text else self._past_reasoning)

    def at_answer(self) -> Self:
        """The prompt plus any answer header, such as gpt-oss's, after which a grammar can start."""
        return self._extended(self.tags.answer_header if self.thinking else "", None)

    def before_arguments(self, call_id: str, parser: ReplyParser) -> Self:
        """The prompt extended by the reply up to a tool call's arguments, to regenerate them."""
        text = parser.text_before_arguments(call_id, self.protected_tokens.escape)
        if parser.ended_in_reasoning:
            return self._extended(self._opening + text, None)
        has_thought = parser.thought or self.thinking == "open"
        context = self.after_reasoning(parser.thought, [], is_cut=False) if has_thought else self
        return context._extended(text, None)

    @property
    def _past_reasoning(self) -> ThinkingMode:
        return "answering" if self.thinking == "answering" else "closed"

    @property
    def _opening(self) -> str:
        return "" if self.thinking == "open" else self.tags.open

    def _extended(
        self, text: str, thinking: ThinkingMode | None, ids: Sequence[int] | None = None
    ) -> Self:
        return replace(
            self,
            ids=(*self.ids, *(ids or self.tokenizer.encode(text))),
            text=None if self.text is None else self.text + text,
            thinking=thinking,
        )

    def _closed_ids(self, ids: list[int], closing: str, is_cut: bool) -> list[int]:
        """The token ids of the reasoning, followed by those of its closing tag.

        The generated ids are reused, so that the backend's prefix cache is hit. Only a last token
        that runs on past the closing tag is tokenized again.
        """
        pieces = list(map(self.tokenizer.piece, ids))
        output = b"".join(pieces)
        thought = output if is_cut else output.rpartition(self.tags.close.encode())[0]
        wanted = thought + closing.encode()
        ends = [0, *accumulate(map(len, pieces))]
        kept = bisect_right(ends, len(commonprefix([output, wanted]))) - 1  # noqa: RUF071
        return ids[:kept] + self.tokenizer.encode(wanted[ends[kept] :].decode(errors="ignore"))
