"""A model's token limits.

TensorRT-LLM silently shortens an output that does not fit, so the gateway has to know the limits
and refuse such a request itself.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from gateway.config.settings import Settings
from gateway.errors import InvalidRequest, PromptTooLong
from gateway.tokenizer.model_config import context_size
from gateway.triton.engine_build import EngineBuild

INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class TokenLimits:
    """The context size and the longest prompt, in tokens. None means that no limit is known."""

    max_total_tokens: int | None
    input_limit: int | None  # The limit on the prompt's length, apart from the context size.
    is_generating: bool = True  # False for embeddings, which need no room for an output token.

    @classmethod
    def load(cls, settings: Settings, model_folder: Path, build: EngineBuild) -> Self:
        """Take each limit from its flag, else the engine's config, else the model's own files."""
        total = settings.max_total_tokens or build.max_total_tokens or context_size(model_folder)
        return cls(total, settings.max_input_tokens or build.max_input_tokens)

    @cached_property
    def max_input_tokens(self) -> int | None:
        total = self.max_total_tokens
        limits = [self.input_limit, total and total - self.is_generating]
        return min((limit for limit in limits if limit is not None), default=None)

    def prompt_too_long(self, tokens: int | None = None) -> PromptTooLong:
        # LiteLLM and LangChain recognise a full context by the words "prompt is too long".
        counted = "is longer" if tokens is None else f"has {tokens}"
        context = f" (its context is {self.max_total_tokens})" if self.max_total_tokens else ""
        return PromptTooLong(
            f"The prompt is too long: this model takes {self.max_input_tokens} input tokens"
            f"{context}, and the prompt {counted}. Shorten it, or truncate it to that many.",
            tokens=tokens,
            limit=self.max_input_tokens,
        )

    def check_prompt(self, tokens: int) -> None:
        if self.max_input_tokens is not None and tokens > self.max_input_tokens:
            raise self.prompt_too_long(tokens)

    def room_for_prompt(self, output_tokens: int) -> int | None:
        """The longest prompt that leaves room for this many output tokens, if there is a limit."""
        if self.max_total_tokens is None or self.max_input_tokens is None:
            return self.max_input_tokens
        if output_tokens >= self.max_total_tokens:
            raise InvalidRequest(
                f"{output_tokens} new tokens would leave no room for the prompt in this model's "
                f"{self.max_total_tokens}-token context. Ask for fewer."
            )
        return min(self.max_input_tokens, self.max_total_tokens - output_tokens)

    def room_after(self, prompt_tokens: int) -> int:
        """How many tokens can be generated after a prompt. Zero or less if it is too long."""
        if self.max_input_tokens is not None and prompt_tokens > self.max_input_tokens:
            return 0
        return (self.max_total_tokens or INT32_MAX) - prompt_tokens

    def output_limit(self, prompt_tokens: int, asked: int | None, default: int) -> int:
        """Choose a request's max_new_tokens. Raises if `asked` does not fit in the context.

        If `asked` is None, use `default`, lowered to the room left after the prompt.
        """
        room = self.room_after(prompt_tokens)
        if self.max_total_tokens and asked is not None and asked > room:
            message = (
                f"The prompt is too long for this limit: its {prompt_tokens} tokens and {asked} "
                f"new ones do not fit in this model's {self.max_total_tokens}-token context. "
                f"Ask for at most {room}."
            )
            if (longest := self.max_total_tokens - asked) < 1:
                # The requested output alone fills the context, so a shorter prompt would not help.
                raise InvalidRequest(message)
            raise PromptTooLong(message, tokens=prompt_tokens, limit=longest)
        return asked or min(default, room)
