"""The routes of OpenAI's Responses API."""

from functools import partial
from typing import Any

from fastapi import Request, Response

from gateway.api.common.app_context import AppContext
from gateway.api.common.encoding import json_response
from gateway.api.common.router import BODY_ERRORS, Router
from gateway.api.responses import shapes
from gateway.api.responses.errors import ResponsesEnvelope
from gateway.api.responses.params import ResponsesParams
from gateway.api.responses.responder import ResponsesResponder
from gateway.api.responses.stored_items import StoredItems
from gateway.model.registry import ModelRegistry


def routers(context: AppContext) -> list[Router]:
    # A 404 under /responses gets this API's error format too: it comes from a wrong SDK base URL.
    router = Router(tags=["OpenAI"], envelope=ResponsesEnvelope(), claimed_paths=("/responses",))
    post = partial(router.post_json, body=ResponsesParams, example={"input": "Hello"})
    stored = StoredItems()

    def count_tokens(models: ModelRegistry, body: dict[str, Any]) -> int:
        return ResponsesParams.count_tokens(models, stored.resolved(body))

    @post("/v1/responses", reply=shapes.ResponseObject, event=shapes.ResponseEvent)
    async def responses(request: Request) -> Response:
        """Generate the model's response to a conversation, as output items."""
        return await context.reply(request, partial(ResponsesResponder, stored))

    @post("/v1/responses/input_tokens", reply=shapes.InputTokens, errors=BODY_ERRORS)
    async def input_tokens(request: Request) -> Response:
        """Count the tokens of the prompt that `/v1/responses` would make of this body."""
        tokens = await context.read(request, count_tokens)
        count = shapes.InputTokens(object="response.input_tokens", input_tokens=tokens)
        return json_response(count)

    return [router]
