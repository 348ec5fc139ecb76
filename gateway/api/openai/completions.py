"""`/v1/completions`."""

import codecs
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from gateway.api.openai import responses
from gateway.api.openai.params import Parameters
from gateway.api.openai.responder import Choice, OpenAiResponder, finish_reason, stop_reason
from gateway.api.params.fields import MAX_GENERATIONS
from gateway.errors import InvalidRequest
from gateway.generation.generation import Ending
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.request import Request
from gateway.stream import Finish, Token

DEFAULT_LIMIT = 16


def _prompts(prompt: Any) -> Any:
    match prompt:
        case str() | [] | [int(), *_]:
            return [prompt]
        case list() if set(map(type, prompt)) <= {str, list}:
            return prompt
    raise ValueError("must be text, a list of token ids, or a list of either")


class CompletionParameters(Parameters):
    prompt: Annotated[
        list[str | list[int]],
        PlainValidator(_prompts, json_schema_input_type=str | list[int] | list[str | list[int]]),
    ]
    echo: bool = Field(False, description="Start the text with the prompt.")
    logprobs: Annotated[int, Field(ge=0)] | bool = Field(
        False, description="0 or 1 gives the log probabilities of the chosen tokens."
    )


class CompletionResponder(OpenAiResponder):
    id_prefix = "cmpl"
    objects = ("text_completion", "text_completion")

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        model, parameters = CompletionParameters.read(models, body)
        if body.get("tools"):
            raise InvalidRequest("tools is for /v1/chat/completions.")
        scored, prompts = parameters.logprobs is not False, parameters.prompt
        if parameters.logprobs > 1:
            raise InvalidRequest(
                "logprobs above 1 is not supported: only chosen tokens are scored."
            )
        if parameters.echo and scored:
            raise InvalidRequest("echo cannot go with logprobs, because a prompt is never scored.")
        if len(prompts) * parameters.n > MAX_GENERATIONS:
            raise InvalidRequest(f"Prompts times n must be at most {MAX_GENERATIONS}.")
        grammar = parameters.grammar()
        requests = [
            parameters.request(
                model,
                p,
                default_limit=DEFAULT_LIMIT,
                sampled=True,
                grammar=grammar,
                logprobs=scored,
            )
            for p in prompts
        ]
        echoes = [model.text_of(prompt) if parameters.echo else "" for prompt in prompts]
        choices = [
            TextChoice(model, index, request, echoes[index // parameters.n])
            for index, request in enumerate(parameters.copies(requests))
        ]
        super().__init__(model, parameters, choices)


class TextChoice(Choice):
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
        scored = self.scored(tokens, finish)
        texts = [piece.decode(errors="replace") for piece, _ in scored]
        # A token that starts inside a character is at that character.
        lengths = (len(self._characters.decode(piece)) for piece, _ in scored)
        *offsets, self._offset = accumulate(lengths, initial=self._offset)
        return {
            "tokens": texts,
            "token_logprobs": [logprob for _, logprob in scored],
            "text_offset": offsets,
            "top_logprobs": None,
        }
