"""Turning a prompt into the token ids that the backend will run, within the model's limits."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from gateway import request_context
from gateway.errors import InvalidRequest, PromptTooLong
from gateway.model.limits import TokenLimits
from gateway.request import Truncation
from gateway.tokenizer import Tokenizer
from gateway.tokenizer.escaping import escaped_again, for_text_backend, unescaped
from gateway.tokenizer.tokenizer import Tokens
from gateway.triton.dialects.base import Dialect

# Tokenizing takes time and memory, so a prompt is counted only up to this many tokens, or twice
# the model's limit if that is more.
MAX_TOKENS_COUNTED = 200_000


class PromptEncoder(NamedTuple):
    """Tokenizes one model's prompts, and fits them to its token limits."""

    tokenizer: Tokenizer
    limits: TokenLimits
    # The backend's dialect if it takes prompts only as text, which it then tokenizes again itself.
    text_backend: Dialect | None

    def encode(
        self,
        prompt: str | list[int],
        *,
        add_special_tokens: bool,
        is_chat: bool = False,
        truncation: Truncation | None = None,
    ) -> tuple[Sequence[int], str | None]:
        """Validate and truncate a prompt. Returns a request's `prompt_ids` and `prompt_text`."""
        request_context.checkpoint()
        if not isinstance(prompt, str):
            kept = self._fitted(prompt, truncation)
            _check_are_integers(prompt, "The prompt")
            check_ids(self.tokenizer, kept, "The prompt")
            return array("i", kept), None
        backend, text = self.text_backend, prompt
        if backend:
            text = for_text_backend(text)
            text = backend.with_one_prefix(text) if add_special_tokens else text
        whole = self._tokenize(text, add_special_tokens, truncation) if prompt else array("i")
        # A chat prompt gets no trailing EOS, which would end the chat, unless the backend adds one.
        has_suffix = add_special_tokens and (not is_chat or bool(backend and backend.adds_suffix))
        if add_special_tokens and not has_suffix:
            whole = self.tokenizer.without_suffix(whole)
        ids = self._fitted(whole, truncation)
        if len(ids) < len(whole):
            text_ids = self.tokenizer.without_suffix(ids) if has_suffix else ids
            kept_text = self.tokenizer.spell(text_ids)
            prompt = escaped_again(kept_text, prompt) if backend else kept_text
        return ids, prompt

    def chat_ids(
        self, prompt: str, *, add_special_tokens: bool, truncation: Truncation | None = None
    ) -> Sequence[int]:
        """A chat prompt's ids, even if there are more than the model takes."""
        limit = self.limits.max_input_tokens
        most = max(MAX_TOKENS_COUNTED, 2 * (limit or 0))
        if self.tokenizer.part_if_far_over(prompt, most):
            raise PromptTooLong(
                f"The prompt is too long to count: it has more than {most} tokens. Shorten it.",
                limit=limit,
            )
        ids, _ = self._replace(limits=TokenLimits(None, None)).encode(
            prompt, add_special_tokens=add_special_tokens, is_chat=True, truncation=truncation
        )
        return ids

    def as_sent(self, prompt: str) -> str:
        """A prompt as the model will read it, without the gateway's escapes of special tokens."""
        return for_text_backend(prompt) if self.text_backend else unescaped(prompt)

    def _fitted(self, ids: Tokens, truncation: Truncation | None) -> Tokens:
        """A prompt's ids after truncation. Raises if there are none, or too many."""
        if not ids:
            raise InvalidRequest("The prompt is empty. Give some text or token ids.")
        kept = self.tokenizer.truncated(ids, ids, truncation) if truncation else ids
        self.limits.check_prompt(len(kept))
        return kept

    def _tokenize(
        self, text: str, add_special_tokens: bool, truncation: Truncation | None
    ) -> "array[int]":
        """Tokenize a prompt, skipping text that would be refused or truncated anyway."""
        most = self.limits.max_input_tokens
        if truncation and (most is None or truncation.tokens <= most):
            text = self.tokenizer.part_if_far_over(text, *truncation) or text
        elif most is not None and self.tokenizer.part_if_far_over(text, most):
            raise self.limits.prompt_too_long()
        return self.tokenizer.prompt_array(text, add_special_tokens=add_special_tokens)


def check_ids(tokenizer: Tokenizer, ids: Sequence[Any], field_name: str) -> None:
    """Refuse anything that is not an id of the vocabulary.

    TensorRT-LLM does not check ids, and a bad one can fail every request on the engine.
    """
    _check_are_integers(ids, field_name)
    size = tokenizer.vocab_size
    for token_id in (min(ids), max(ids)) if ids else ():
        if not 0 <= token_id < size:
            raise InvalidRequest(
                f"{field_name} has the id {token_id}, outside the vocabulary (0 to {size - 1})."
            )


def _check_are_integers(ids: Sequence[Any], field_name: str) -> None:
    if not set(map(type, ids)) <= {int}:
        raise InvalidRequest(f"{field_name} must hold only whole numbers, as token ids.")
