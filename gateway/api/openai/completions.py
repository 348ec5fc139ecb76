"""The request body and the reply of `/v1/completions`."""

import codecs
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from gateway.api.openai import responses
from gateway.api.openai.params import OpenAiParams
from gateway.api.openai.responder import Choice, OpenAiResponder, finish_reason, stop_reason
from gateway.api.params.fields import MAX_GENERATIONS
from gateway.errors import InvalidRequest
from gateway.generation.generation import Ending
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.request import Request
from gateway.stream import Finish, Token


def _prompts(prompt: Any) -> Any:
    match prompt:
        case str() | [] | [int(), *_]:
            return [prompt]
        case list() if set(map(type, prompt)) <= {str, list}:
            return prompt
    raise ValueError("must be text, a list of token ids, or a list of either")


class CompletionParams(OpenAiParams):
    """One or more prompts to continue, and how to generate their completions."""

    default_max_tokens = 16

    prompt: Annotated[
        list[str | list[int]],
        PlainValidator(_prompts, json_schema_input_type=str | list[int] | list[str | list[int]]),
    ] = Field(description="Text, a list of token ids, or a list of several such prompts.")
    echo: bool = Field(False, description="Start the returned text with the prompt.")
    logprobs: Annotated[int, Field(ge=0)] | bool = Field(
        False, description="0 or 1 returns each generated token's log probability."
    )


class CompletionResponder(OpenAiResponder):
    """Answers `/v1/completions`."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        model, params = CompletionParams.read(models, body)
        if body.get("tools"):
            raise InvalidRequest("This route does not take tools. Use /v1/chat/completions.")
        logprobs, prompts = params.logprobs is not False, params.prompt
        if params.logprobs > 1:
            raise InvalidRequest(
                "logprobs above 1 is not supported: log probabilities are available only for the "
                "generated tokens, not for their alternatives."
            )
        if params.echo and logprobs:
            raise InvalidRequest(
                "echo cannot be combined with logprobs: log probabilities are not available for "
                "the prompt's tokens."
            )
        if len(prompts) * params.n > MAX_GENERATIONS:
            raise InvalidRequest(
                f"The number of prompts multiplied by n must be at most {MAX_GENERATIONS}."
            )
        grammar = params.grammar()
        requests = [
            params.request_for(model, p, grammar=grammar, logprobs=logprobs) for p in prompts
        ]
        echoes = [model.text_of(prompt) if params.echo else "" for prompt in prompts]
        choices = [
            TextChoice(model, index, request, echoes[index // params.n])
            for index, request in enumerate(params.for_each_choice(requests))
        ]
        super().__init__(model, params, choices)


class TextChoice(Choice):
    """One completion, rendered as a stream of chunks or as a whole."""

    def __init__(self, model: Model, index: int, request: Request, echo: str) -> None:
        super().__init__(model, index, request)
        self._echo = echo
        self._offset, self._characters = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def chunks(self, tokens: list[Token], ending: Ending | None) -> Iterator[responses.TextChoice]:
        finish = ending if isinstance(ending, Finish) else None
        for token in tokens:
            last = finish if token is tokens[-1] else None
            if token.text or last or self.request.logprobs:
                yield self._choice(token.text, [token], last)

    def whole(self, tokens: list[Token], finish: Finish) -> responses.TextChoice:
        return self._choice(finish.text, tokens, finish)

    def _choice(
        self, text: str, tokens: list[Token], finish: Finish | None
    ) -> responses.TextChoice:
        text, self._echo = self._echo + text, ""
        return {
            "index": self.index,
            "text": text,
            "logprobs": self._logprobs(tokens, finish) if self.request.logprobs else None,
            "finish_reason": finish_reason(finish) if finish else None,
            "stop_reason": stop_reason(finish) if finish else None,
        }

    def _logprobs(self, tokens: list[Token], finish: Finish | None) -> responses.TextLogprobs:
        scored = self.token_logprobs(tokens, finish)
        texts = [piece.decode(errors="replace") for piece, _ in scored]
        # Offsets count characters. A token that starts inside a character gets that character's
        # offset.
        lengths = (len(self._characters.decode(piece)) for piece, _ in scored)
        *offsets, self._offset = accumulate(lengths, initial=self._offset)
        return {
            "tokens": texts,
            "token_logprobs": [logprob for _, logprob in scored],
            "text_offset": offsets,
            "top_logprobs": None,
        }
