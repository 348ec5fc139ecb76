"""The reply structure that completions and chat share: choices, usage and the final `[DONE]`."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from gateway.api.common.encoding import event, json_list
from gateway.api.common.responder import Responder, Result
from gateway.api.openai import shapes
from gateway.api.openai.params import OpenAiParams
from gateway.generation.generation import Generation
from gateway.generation.update import Update
from gateway.model.model import Model
from gateway.request import GenerateRequest, TokenScore
from gateway.stream import Finish, Token
from gateway.stream.events import NO_ID

DONE = b"data: [DONE]\n\n"
MIN_LOGPROB = -9999.0  # What OpenAI reports for minus infinity, which JSON cannot hold.


class ScoredToken(NamedTuple):
    """A token's own bytes, even if its text was held back, and its log probability."""

    data: bytes
    logprob: float
    name: str  # What `logprobs` calls the token: its text, or its id if the request asks for that.


class ChoiceRenderer(ABC):
    """Renders one generation as an entry of the reply's `choices`."""

    def __init__(
        self, index: int, generation: Generation, request: GenerateRequest, params: OpenAiParams
    ) -> None:
        self.index, self.generation = index, generation
        self.model, self.request = generation.model, request
        self._names_tokens_by_id = params.return_tokens_as_token_ids

    def opening_chunks(self) -> list[Any]:
        """The chunks that start this choice's stream, before any token."""
        return []

    @abstractmethod
    def chunks(self, update: Update) -> list[Any]:
        """The entries of `choices` to stream for one update, one for each event."""

    @abstractmethod
    def whole(self, result: Result) -> Any:
        """The entry of `choices` in an unstreamed reply."""

    def token_logprobs(
        self, tokens: list[Token], finish: Finish | None
    ) -> Iterator[tuple[ScoredToken, list[ScoredToken]]]:
        """Each generated token, with the most likely tokens at its position if they were asked."""
        without_eos = tokens[:-1] if finish and finish.reason == "eos_token" else tokens
        return (
            (
                self.scored(token.id, token.logprob),
                [self.scored(*top) for top in token.top_logprobs],
            )
            for token in without_eos
            if token.logprob is not None
        )

    def scored(self, token_id: int, logprob: float) -> ScoredToken:
        data = self.model.tokenizer.piece(token_id)
        return ScoredToken(data, max(logprob, MIN_LOGPROB), self.token_name(token_id))

    def token_name(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self._names_tokens_by_id else self._text_of(token_id)

    def _text_of(self, token_id: int) -> str:
        return self.model.tokenizer.piece(token_id).decode(errors="replace")

    def prompt_logprobs(self, scores: Sequence[TokenScore], top: int) -> shapes.PromptLogprobs:
        def entry(token_id: int, logprob: float, rank: int) -> tuple[str, shapes.RankedLogprob]:
            return str(token_id), {
                "logprob": max(logprob, MIN_LOGPROB),
                "rank": rank,
                "decoded_token": self._text_of(token_id),
            }

        def position(score: TokenScore) -> dict[str, shapes.RankedLogprob]:
            likeliest = enumerate(score.top_logprobs[:top], 1)
            own = entry(score.id, score.logprob, score.rank)
            return dict([own, *(entry(*token, rank) for rank, token in likeliest)])

        return [None, *map(position, scores)]


def token_ids(tokens: Iterable[Token]) -> list[int]:
    """The ids of these tokens, without the entries that only carry text which was held back."""
    return [token.id for token in tokens if token.id != NO_ID]


def finish_reason(finish: Finish) -> shapes.FinishReason:
    return "length" if finish.reason == "length" else "stop"


def stop_reason(finish: Finish) -> shapes.StopReason:
    stop = finish.matched_stop
    return (stop[0] if len(stop) == 1 else list(stop)) if isinstance(stop, tuple) else stop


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
        self._model, self._choices, self._choices_per_prompt = model, choices, params.n
        self._has_opened = False
        self._first_chunk_fields: dict[str, Any] = {}  # What only a stream's first event has.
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
        chunks = self._choices[position].chunks(update)
        if update.token and not self._has_opened:
            # Open every choice at once: the OpenAI SDK's stream helper fails unless the choices
            # first appear in index order.
            chunks[:0] = [chunk for choice in self._choices for chunk in choice.opening_chunks()]
            self._has_opened = True
        events = []
        for chunk in chunks:
            self._completion["choices"] = [chunk]
            if self._has_continuous_usage:
                prompt_tokens = len(self._choices[chunk["index"]].request.prompt_ids)
                generated = update.generated_tokens if chunk["index"] == position else 0
                self._completion["usage"] = _usage_of(prompt_tokens, generated)
            if self._first_chunk_fields:
                fields, self._first_chunk_fields = self._first_chunk_fields, {}
                events.append(event({**self._completion, **fields}))
            else:
                events.append(event(self._completion))
        return b"".join(events)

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
        # A prompt counts once, however many choices it has.
        firsts = finishes[:: self._choices_per_prompt]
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
