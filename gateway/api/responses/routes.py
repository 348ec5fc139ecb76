"""The routes of OpenAI's Responses API."""

from functools import partial
from typing import Any

from fastapi import Request, Response

from gateway.api.common.app_context import AppContext
from gateway.api.common.encoding import json_response
from gateway.api.common.router import Router
from gateway.api.responses import shapes
from gateway.api.responses.errors import ResponsesEnvelope
from gateway.api.responses.params import ResponsesParams
from gateway.api.responses.responder import ResponsesResponder
from gateway.model.registry import ModelRegistry

EXAMPLE = {"input": "Hello"}


def routers(context: AppContext) -> list[Router]:
    # A path without /v1 comes from a wrong SDK base URL.
    router = Router(tags=["OpenAI"], envelope=ResponsesEnvelope(), claimed_paths=("/responses",))

    @router.post(
        "/v1/responses",
        **router.generating_route(
            ResponsesParams, EXAMPLE, shapes.ResponseObject, shapes.ResponseEvent
        ),
    )
    async def responses(request: Request) -> Response:
        """Generate the model's response to a conversation, as output items. Nothing is stored."""
        return await context.reply(request, ResponsesResponder)

    def count(models: ModelRegistry, body: dict[str, Any]) -> Response:
        model, params = ResponsesParams.read(models, body)
        tokens = params.count_tokens(model)
        return json_response(
            shapes.InputTokens(object="response.input_tokens", input_tokens=tokens)
        )

    @router.post(
        "/v1/responses/input_tokens",
        **router.counting_route(ResponsesParams, EXAMPLE, shapes.InputTokens),
    )
    async def input_tokens(request: Request) -> Response:
        """Count the tokens of the prompt that `/v1/responses` would make of this body."""
        return await context.bodies.read(request, partial(count, context.models_for(request)))

    return [router]
