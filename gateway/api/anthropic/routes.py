"""The routes of Anthropic's Messages API."""

from functools import partial

from fastapi import Request, Response

from gateway.api.anthropic import shapes
from gateway.api.anthropic.errors import AnthropicEnvelope, AnthropicError
from gateway.api.anthropic.params import MessagesParams
from gateway.api.anthropic.responder import MessagesResponder
from gateway.api.common.app_context import AppContext
from gateway.api.common.encoding import json_response
from gateway.api.common.router import BODY_ERRORS, Router

# Path prefixes whose 404s get Anthropic's error format. The last two mean a wrong SDK base URL.
CLAIMED_PATHS = ("/v1/messages", "/v1/v1/messages", "/messages")
EXAMPLE = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 100}


def routers(context: AppContext) -> list[Router]:
    router = Router(tags=["Anthropic"], envelope=AnthropicEnvelope(), claimed_paths=CLAIMED_PATHS)
    post = partial(router.post_json, body=MessagesParams, example=EXAMPLE)

    @post("/v1/messages", reply=shapes.AssistantMessage, event=shapes.MessageEvent | AnthropicError)
    async def messages(request: Request) -> Response:
        """Generate the assistant's reply to a conversation, as content blocks."""
        return await context.reply(request, MessagesResponder)

    @post("/v1/messages/count_tokens", reply=shapes.TokenCount, errors=BODY_ERRORS)
    async def count_tokens(request: Request) -> Response:
        """Count the tokens of the prompt that `/v1/messages` would make of this body."""
        tokens = await context.read(request, MessagesParams.count_tokens)
        return json_response(shapes.TokenCount(input_tokens=tokens))

    return [router]
