"""The routes of OpenAI's Responses API."""

from functools import partial

from fastapi import Request, Response

from gateway.api.common.app_context import AppContext
from gateway.api.common.encoding import json_response
from gateway.api.common.router import BODY_ERRORS, Router
from gateway.api.responses import shapes
from gateway.api.responses.errors import ResponsesEnvelope
from gateway.api.responses.params import ResponsesParams
from gateway.api.responses.responder import ResponsesResponder


def routers(context: AppContext) -> list[Router]:
    # A 404 under /responses gets this API's error format too: it comes from a wrong SDK base URL.
    router = Router(tags=["OpenAI"], envelope=ResponsesEnvelope(), claimed_paths=("/responses",))
    post = partial(router.post_json, body=ResponsesParams, example={"input": "Hello"})

    @post("/v1/responses", reply=shapes.ResponseObject, event=shapes.ResponseEvent)
    async def responses(request: Request) -> Response:
        """Generate the model's response to a conversation, as output items. Nothing is stored."""
        return await context.reply(request, ResponsesResponder)

    @post("/v1/responses/input_tokens", reply=shapes.InputTokens, errors=BODY_ERRORS)
    async def input_tokens(request: Request) -> Response:
        """Count the tokens of the prompt that `/v1/responses` would make of this body."""
        tokens = await context.read(request, ResponsesParams.count_tokens)
        count = shapes.InputTokens(object="response.input_tokens", input_tokens=tokens)
        return json_response(count)

    return [router]
