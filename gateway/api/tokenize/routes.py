"""The `/tokenize` and `/detokenize` routes."""

from functools import partial
from typing import Any, NotRequired

from fastapi import Request, Response
from pydantic import TypeAdapter
from typing_extensions import TypedDict

from gateway.api.common import openapi
from gateway.api.common.app_context import AppContext
from gateway.api.common.encoding import json_response
from gateway.api.common.params.generation import GenerationParams
from gateway.api.common.router import Router
from gateway.api.openai.chat_params import ChatParams
from gateway.api.tgi.params import body_schema, read_params
from gateway.errors import InvalidRequest
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry

MAX_TOKENS_LISTED = 200_000  # Each listed token takes nearly a kilobyte of memory.


class InputToken(TypedDict):
    """A token of the prompt. `start` and `stop` are character offsets into `inputs`."""

    id: int
    text: str
    start: int
    stop: int


class ChatPrompt(TypedDict):
    """The text that the chat template makes of `messages`, and its token ids."""

    prompt: str
    ids: list[int]


class TokenIds(TypedDict):
    """The token ids to turn into text, and optionally the model whose tokenizer to use."""

    tokens: list[int]
    model: NotRequired[str]


class DecodedText(TypedDict):
    """The text of the token ids, with any special tokens spelled out."""

    prompt: str


def routers(context: AppContext) -> list[Router]:
    router = Router(tags=["Generate"])
    either = {"anyOf": [body_schema(), openapi.inlined(ChatParams.model_json_schema())]}

    @router.post(
        "/tokenize",
        response_model=list[InputToken] | ChatPrompt,
        responses=router.error_responses("invalid_request", "too_large", "unknown_model"),
        openapi_extra=openapi.request_body(either, {"inputs": "Hello, world"}),
    )
    async def tokenize(request: Request) -> Response:
        """List the tokens of `inputs`. Given `messages`, return the chat prompt and its ids."""
        return await context.bodies.read(request, partial(_tokenize, context.models_for(request)))

    @router.post(
        "/detokenize",
        response_model=DecodedText,
        responses=router.error_responses("invalid_request", "too_large", "unknown_model"),
        openapi_extra=openapi.request_body(TypeAdapter(TokenIds).json_schema(), {"tokens": [1, 2]}),
    )
    async def detokenize(request: Request) -> Response:
        """Return the text of a list of token ids."""
        return await context.bodies.read(request, partial(_detokenize, context.models_for(request)))

    return [router]


def _detokenize(models: ModelRegistry, body: dict[str, Any]) -> Response:
    model, ids = models.named(body.get("model")), body.get("tokens")
    if not isinstance(ids, list):
        raise InvalidRequest("tokens must be a list of token ids.")
    if len(ids) > (most := _most_tokens(model)):
        raise InvalidRequest(f"tokens has more than {most} ids, which is the limit of /detokenize.")
    model.check_ids(ids, "tokens")
    return json_response(DecodedText(prompt=model.tokenizer.decode(ids)))


def _most_tokens(model: Model) -> int:
    return max(MAX_TOKENS_LISTED, model.limits.max_input_tokens or 0)


def _tokenize(models: ModelRegistry, body: dict[str, Any]) -> Response:
    if body.get("messages") is not None:
        model, chat = ChatParams.read(models, body)
        prompt, prompts = model.chat.prompt(chat.conversation()), model.prompts
        _check_length(model, prompt)
        ids = prompts.chat_ids(
            prompt, add_special_tokens=chat.add_special_tokens, truncation=chat.prompt_truncation()
        )
        return json_response(ChatPrompt(prompt=prompts.as_sent(prompt), ids=list(ids)))
    params = read_params(body)
    if not isinstance(params.inputs, str):
        raise InvalidRequest(
            f"On /tokenize, {params.name_of('inputs')} must be text, not token ids."
        )
    return json_response(
        _tokens(models.named(params.model, params.lora_name), params.inputs, params)
    )


def _check_length(model: Model, text: str) -> None:
    most = _most_tokens(model)
    if model.tokenizer.part_over(text, most):
        raise InvalidRequest(
            f"The text has more than {most} tokens, which is the limit of /tokenize."
        )


def _tokens(model: Model, text: str, params: GenerationParams) -> list[InputToken]:
    _check_length(model, text)
    located = model.tokenizer.locate(text, add_special_tokens=params.add_special_tokens)
    if truncation := params.prompt_truncation():
        located = model.tokenizer.truncated(located, [i for i, _ in located], truncation)
    return [
        {"id": token_id, "text": text[start:stop], "start": start, "stop": stop}
        for token_id, (start, stop) in located
    ]
