"""The reply structure that completions and chat share: choices, usage and the final `[DONE]`."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from gateway.api.common.encoding import DONE, PLACEHOLDER, EventTemplate, event, json_list
from gateway.api.common.responder import Responder, Result
from gateway.api.openai import shapes
from gateway.api.openai.params import OpenAiParams
from gateway.chat.reply.parts import Reasoning, Text
from gateway.generation.generation import Generation
from gateway.generation.update import Update
from gateway.model.model import Model
from gateway.request import GenerateRequest, TokenScore
from gateway.stream import Finish, Token
from gateway.stream.events import NO_ID

MIN_LOGPROB = -9999.0  # The logprob that OpenAI reports for minus infinity, which JSON cannot hold.


class ChoiceRenderer(ABC):
    """Renders one generation as an entry of the reply's `choices`."""

    def __init__(
        self, index: int, generation: Generation, request: GenerateRequest, params: OpenAiParams
    ) -> None:
        self.index, self.generation = index, generation
        self.model, self.request = generation.model, request
        self.templates: dict[type, EventTemplate] = {}  # By the type of a `lone_text`.
        self._lists_tokens = request.logprobs or request.returns_ids
        self._names_tokens_by_id = params.return_tokens_as_token_ids

    def opening_chunks(self) -> list[Any]:
        """The chunks that start this choice's stream, before any token."""
        return []

    @abstractmethod
    def lone_text(self, update: Update) -> Text | Reasoning | None:
        """The update's one piece of answer or reasoning, if its chunk would carry nothing else.

        Most tokens are like that. Their events differ only in the text, and come from a template.
        """

    @abstractmethod
    def chunks(self, update: Update) -> list[Any]:
        """This choice's streamed chunks for one update. Each goes in `choices` of one event."""

    @abstractmethod
    def whole(self, result: Result) -> Any:
        """The entry of `choices` in an unstreamed reply."""

    def reasons(self, finish: Finish) -> tuple[shapes.FinishReason, shapes.StopReason]:
        """A finished choice's `finish_reason` and `stop_reason`."""
        stop = finish.matched_stop
        matched = (stop[0] if len(stop) == 1 else list(stop)) if isinstance(stop, tuple) else stop
        return "length" if finish.reason == "length" else "stop", matched

    def token_name(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self._names_tokens_by_id else self._text_of(token_id)

    def _text_of(self, token_id: int) -> str:
        return self.model.tokenizer.piece(token_id).decode(errors="replace")

    def prompt_logprobs(self, scores: Sequence[TokenScore], top: int) -> shapes.PromptLogprobs:
        return [None, *(self._ranked(score, top) for score in scores)]

    def _ranked(self, score: TokenScore, top: int) -> dict[str, shapes.RankedLogprob]:
        ranked = [(score.rank, (score.id, score.logprob)), *enumerate(score.top_logprobs[:top], 1)]
        return {
            str(token_id): {
                "logprob": max(logprob, MIN_LOGPROB),
                "rank": rank,
                "decoded_token": self._text_of(token_id),
            }
            for rank, (token_id, logprob) in ranked
        }


class OpenAiResponder(Responder):
    """Wraps a request's choices in OpenAI's completion object, streamed or whole."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]  # The value of `object` in an unstreamed reply.
    chunk_object: ClassVar[str]  # The value of `object` in a streamed chunk.

    def __init__(
        self, model: Model, params: OpenAiParams, choices: Sequence[ChoiceRenderer]
    ) -> None:
        self.stream = params.stream
        self.generations = [choice.generation for choice in choices]
        self._model, self._choices, self.choices_per_prompt = model, choices, params.n
        self._has_opened = False
        self._completion: shapes.Completion[Any] = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": int(time.time()),
            "model": params.reply_name(model),
            "choices": [],
        }
        options = params.stream_options
        if self.stream and options.include_usage:
            self._completion["usage"] = None
        self._has_continuous_usage = options.include_usage and options.continuous_usage_stats

    def events(self, position: int, update: Update) -> bytes:
        choice = self._choices[position]
        lone = choice.lone_text(update)
        if lone is None or self._has_continuous_usage or not self._has_opened:
            return self._render(position, update)
        if not (template := choice.templates.get(kind := type(lone))):
            sample = Update(Token(NO_ID, PLACEHOLDER), [kind(PLACEHOLDER)])
            template = choice.templates[kind] = EventTemplate(self._render(position, sample))
        return template.filled_with(lone.text)

    def _render(self, position: int, update: Update) -> bytes:
        chunks = self._choices[position].chunks(update)
        if update.token and not self._has_opened:
            # Send every choice's opening chunk at once: the OpenAI SDK's stream helper fails unless
            # the choices first appear in index order.
            chunks[:0] = [chunk for choice in self._choices for chunk in choice.opening_chunks()]
            self._has_opened = True
        events = b""
        for chunk in chunks:
            self._completion["choices"] = [chunk]
            if self._has_continuous_usage:
                prompt_tokens = len(self._choices[chunk["index"]].request.prompt_ids)
                generated = update.generated_tokens if chunk["index"] == position else 0
                self._completion["usage"] = _usage_of(prompt_tokens, generated)
            events += event(self._completion)
            # Only the first chunk of a streamed chat lists the prompt's token ids.
            if "prompt_token_ids" in self._completion:
                del self._completion["prompt_token_ids"]
        return events

    def closing_events(self, finishes: list[Finish]) -> bytes:
        if "usage" not in self._completion:
            return DONE
        return event(self._completion | {"choices": [], "usage": self._usage(finishes)}) + DONE

    def body(self, results: list[Result]) -> shapes.Completion[Any]:
        choices = json_list(
            c.whole(result) for c, result in zip(self._choices, results, strict=True)
        )
        finishes = [result.finish for result in results]
        return {**self._completion, "choices": choices, "usage": self._usage(finishes)}

    def _usage(self, finishes: list[Finish]) -> shapes.Usage:
        generated = sum(finish.generated_tokens for finish in finishes)
        # A prompt's tokens count once in `usage`, however many choices it has.
        firsts = finishes[:: self.choices_per_prompt]
        usage = _usage_of(sum(finish.prompt_tokens for finish in firsts), generated)
        if cached := [f.cached_tokens for f in firsts if f.cached_tokens is not None]:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(cached)}
        if self._model.chat.reasoning_tags:
            reasoning = sum(finish.reasoning_tokens for finish in finishes)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage


def _usage_of(prompt_tokens: int, completion_tokens: int) -> shapes.Usage:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
