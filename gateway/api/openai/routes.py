import time
from typing import Any

from fastapi import APIRouter, Request, Response

from gateway.api.http import openapi
from gateway.api.http.context import AppContext
from gateway.api.http.errors import OpenAiError
from gateway.api.openai import responses
from gateway.api.openai.chat import ChatParameters, ChatResponder
from gateway.api.openai.completions import CompletionParameters, CompletionResponder
from gateway.model.model import Model


def routes(context: AppContext) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    started = int(time.time())

    def card(model: Model, name: str) -> responses.ModelCard:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "triton-gateway",
            "max_model_len": model.limits.max_total_tokens,
        }

    @router.post(
        "/completions",
        **_described(
            CompletionParameters, {"prompt": "1, 2,"}, responses.Envelope[responses.TextChoice]
        ),
    )
    async def completions(request: Request) -> Response:
        """Continue a prompt, or each of several."""
        return await context.reply(request, CompletionResponder)

    hello = {"messages": [{"role": "user", "content": "Hello"}]}

    @router.post(
        "/chat/completions",
        **_described(ChatParameters, hello, responses.Envelope[responses.ChatChoice]),
    )
    async def chat_completions(request: Request) -> Response:
        """Reply to a conversation, put through the model's chat template."""
        return await context.reply(request, ChatResponder)

    @router.get("/models")
    async def list_models() -> responses.ModelList:
        """One entry for each served name."""
        return {
            "object": "list",
            "data": [card(m, name) for m in context.models for name in m.names],
        }

    @router.get("/models/{name:path}", responses=openapi.errors("unknown_model", openai=True))
    async def one_model(name: str) -> responses.ModelCard:
        return card(context.models.named(name), name)

    return router


def _described(parameters: Any, example: dict[str, Any], answer: Any) -> dict[str, Any]:
    events = {"content": openapi.event_stream(answer | OpenAiError)}
    return {
        "response_model": answer,
        "responses": {200: events, **openapi.errors(openai=True)},
        "openapi_extra": openapi.request_body(parameters.model_json_schema(), example),
    }
