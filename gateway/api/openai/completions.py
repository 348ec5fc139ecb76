"""The request body and the reply of `/v1/completions`."""

import codecs
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from gateway.api.openai import shapes
from gateway.api.openai.params import OpenAiParams
from gateway.api.openai.responder import Choice, OpenAiResponder, finish_reason, stop_reason
from gateway.api.params.fields import MAX_GENERATIONS, MAX_TOP_LOGPROBS, check_echo_size
from gateway.errors import InvalidRequest
from gateway.generation.generation import Generation
from gateway.generation.leg import Ending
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
    top_logprobs_name = "logprobs above 1"

    prompt: Annotated[
        list[str | list[int]],
        PlainValidator(_prompts, json_schema_input_type=str | list[int] | list[str | list[int]]),
    ] = Field(description="Text, a list of token ids, or a list of several such prompts.")
    echo: bool = Field(False, description="Start the returned text with the prompt.")
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | bool = Field(
        False,
        description="Return each generated token's log probability, and this many of the likeliest "
        "tokens at its position if the backend can.",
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
        if body.get("top_logprobs"):
            raise InvalidRequest(
                "This route does not take top_logprobs. Give the number in logprobs."
            )
        # Clients send 1 just to get the generated tokens' scores, so any backend may serve that.
        wants_top = params.logprobs > 1 or "top_logprobs" in model.abilities
        top_logprobs = int(params.logprobs) if wants_top else 0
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
            params.request_for(
                model, p, grammar=grammar, logprobs=logprobs, top_logprobs=top_logprobs
            )
            for p in prompts
        ]
        echoes = [model.text_of(prompt) if params.echo else "" for prompt in prompts]
        check_echo_size("echo", params.n * sum(map(len, echoes)))
        choices = [
            TextChoice(model, index, request, echoes[index // params.n])
            for index, request in enumerate(params.for_each_choice(requests))
        ]
        super().__init__(model, params, choices)


class TextChoice(Choice):
    """One completion, rendered as a stream of chunks or as a whole."""

    def __init__(self, model: Model, index: int, request: Request, echo: str) -> None:
        super().__init__(model, index, Generation(model, request))
        self._echo = echo
        self._offset, self._characters = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def chunks(self, tokens: list[Token], ending: Ending | None) -> Iterator[shapes.TextChoice]:
        finish = ending if isinstance(ending, Finish) else None
        for token in tokens:
            last = finish if token is tokens[-1] else None
            if token.text or last or self.request.logprobs:
                yield self._choice(token.text, [token], last)

    def whole(self, tokens: list[Token], finish: Finish) -> shapes.TextChoice:
        return self._choice(finish.text, tokens, finish)

    def _choice(self, text: str, tokens: list[Token], finish: Finish | None) -> shapes.TextChoice:
        text, self._echo = self._echo + text, ""
        return {
            "index": self.index,
            "text": text,
            "logprobs": self._logprobs(tokens, finish) if self.request.logprobs else None,
            "finish_reason": finish_reason(finish) if finish else None,
            "stop_reason": stop_reason(finish) if finish else None,
        }

    def _logprobs(self, tokens: list[Token], finish: Finish | None) -> shapes.TextLogprobs:
        scored = list(self.token_logprobs(tokens, finish))
        # Offsets count characters. A token that starts inside a character gets that character's
        # offset.
        lengths = (len(self._characters.decode(token.data)) for token, _ in scored)
        # As in OpenAI's API, the generated token is listed even if it is not among the likeliest.
        tops = [{top.text: top.logprob for top in [*likeliest, own]} for own, likeliest in scored]
        *offsets, self._offset = accumulate(lengths, initial=self._offset)
        return {
            "tokens": [token.text for token, _ in scored],
            "token_logprobs": [token.logprob for token, _ in scored],
            "text_offset": offsets,
            "top_logprobs": tops if self.request.top_logprobs else None,
        }
