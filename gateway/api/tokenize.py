"""`/tokenize`: a prompt as the model would get it."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict

from gateway.api.http import openapi
from gateway.api.http.context import AppContext
from gateway.api.http.encoding import json_response
from gateway.api.openai.chat import ChatParameters
from gateway.api.params.generation import GenerationParams
from gateway.api.tgi.params import body_schema, read_parameters
from gateway.errors import InvalidRequest
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry

MAX_TOKENS_LISTED = 200_000  # Each costs most of a kilobyte of memory.


class InputToken(TypedDict):
    id: int
    text: str
    start: int
    stop: int


class ChatPrompt(TypedDict):
    prompt: str
    ids: list[int]


def routes(context: AppContext) -> APIRouter:
    router = APIRouter(tags=["Generate"])
    either = {"anyOf": [body_schema(), openapi.inlined(ChatParameters.model_json_schema())]}

    @router.post(
        "/tokenize",
        response_model=list[InputToken] | ChatPrompt,
        responses=openapi.errors("invalid_request", "too_large", "unknown_model"),
        openapi_extra=openapi.request_body(either, {"inputs": "Hello, world"}),
    )
    async def tokenize(request: Request) -> Response:
        """The tokens of `inputs`, with their spans; or for `messages`, the prompt and its ids."""
        return await context.bodies.read(request, partial(_tokenize, context.models))

    return router


def _tokenize(models: ModelRegistry, body: dict[str, Any]) -> Response:
    if body.get("messages") is not None:
        model, chat = ChatParameters.read(models, body)
        prompt = chat.prompt(model)
        ids = [token["id"] for token in _tokens(model, prompt, chat)]
        return json_response(ChatPrompt(prompt=prompt, ids=ids))
    parameters = read_parameters(body)
    if not isinstance(parameters.inputs, str):
        raise InvalidRequest("inputs must be text here.")
    return json_response(_tokens(models.named(parameters.model), parameters.inputs, parameters))


def _tokens(model: Model, text: str, controls: GenerationParams) -> list[InputToken]:
    most = max(MAX_TOKENS_LISTED, model.limits.max_input_tokens or 0)
    if model.tokenizer.tail_over(text, most):
        raise InvalidRequest(f"The text has more than {most} tokens, the most that are listed.")
    located = model.tokenizer.locate(text, add_special_tokens=controls.add_special_tokens)
    if located and controls.truncate:
        located = model.tokenizer.last_tokens(located, located[0][0], controls.truncate)
    return [
        {"id": token_id, "text": text[start:stop], "start": start, "stop": stop}
        for token_id, (start, stop) in located
    ]
