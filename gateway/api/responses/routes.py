"""The routes of OpenAI's Responses API."""

from functools import partial
from typing import Any

from fastapi import Request, Response

from gateway.api.common.app_context import AppContext
from gateway.api.common.encoding import LongJsonResponse, json_response
from gateway.api.common.router import BODY_ERRORS, Router
from gateway.api.responses import shapes
from gateway.api.responses.errors import ResponsesEnvelope
from gateway.api.responses.params import ResponsesParams
from gateway.api.responses.responder import ResponsesResponder
from gateway.api.responses.stored import StoredResponses
from gateway.errors import InvalidRequest
from gateway.model.registry import ModelRegistry


def routers(context: AppContext) -> list[Router]:
    # A 404 under /responses gets this API's error format too: it comes from a wrong SDK base URL.
    router = Router(tags=["OpenAI"], envelope=ResponsesEnvelope(), claimed_paths=("/responses",))
    post = partial(router.post_json, body=ResponsesParams, example={"input": "Hello"})
    missing = router.error_responses("not_found")

    def stored() -> StoredResponses:
        return StoredResponses(context.stores)

    @post("/v1/responses", reply=shapes.ResponseObject, event=shapes.ResponseEvent)
    async def responses(request: Request) -> Response:
        """Generate the model's response to a conversation, as output items."""
        return await context.reply(request, partial(ResponsesResponder, stored()))

    @post("/v1/responses/input_tokens", reply=shapes.InputTokens, errors=BODY_ERRORS)
    async def input_tokens(request: Request) -> Response:
        """Count the tokens of the prompt that `/v1/responses` would make of this body."""
        tokens = await context.read(request, partial(_count_tokens, stored()))
        count = shapes.InputTokens(object="response.input_tokens", input_tokens=tokens)
        return json_response(count)

    @router.get("/v1/responses/{id}", response_model=shapes.ResponseObject, responses=missing)
    async def retrieve(request: Request, id: str) -> Response:
        """Return a stored response."""
        if request.query_params.get("stream", "false").lower() != "false":
            raise InvalidRequest("A stored response cannot be streamed. Leave stream out.")
        budget = context.bodies.budget
        found = await stored().response_json(id, lambda size: budget.cover(size, size))
        return LongJsonResponse([found])

    @router.delete("/v1/responses/{id}", responses=missing)
    async def delete(id: str) -> shapes.Deleted:
        """Delete a stored response. Later turns of its conversation keep their copy of it."""
        await stored().delete(id)
        return {"id": id, "object": "response.deleted", "deleted": True}

    return [router]


def _count_tokens(stored: StoredResponses, models: ModelRegistry, body: dict[str, Any]) -> int:
    return ResponsesParams.count_tokens(models, stored.resolved(body))
