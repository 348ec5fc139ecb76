"""The routes of TGI's API."""

from functools import partial

from fastapi import Request, Response

from gateway.api.common.app_context import AppContext
from gateway.api.common.errors import Error
from gateway.api.common.params.fields import MAX_GENERATIONS
from gateway.api.common.router import Router
from gateway.api.tgi import shapes
from gateway.api.tgi.params import body_schema
from gateway.api.tgi.responder import GenerateResponder

EXAMPLE = {"inputs": "1, 2, 3, 4,", "parameters": {"max_new_tokens": 40, "stop": [" 8"]}}


def routers(context: AppContext) -> list[Router]:
    router = Router(tags=["Generate"])
    body = body_schema()
    batch = {"type": "array", "items": body_schema(), "minItems": 1, "maxItems": MAX_GENERATIONS}
    body["properties"]["requests"] = batch
    generating = partial(router.post_json, body=body, example=EXAMPLE, event=shapes.Event | Error)

    @generating("/generate", reply=shapes.Generated | shapes.Results)
    async def generate(request: Request) -> Response:
        """Generate text for one prompt, or for each item of `requests`. Set `stream` to stream."""
        return await context.reply(request, GenerateResponder)

    @generating("/generate_stream")
    async def generate_stream(request: Request) -> Response:
        """The same as `/generate`, but always streamed as server-sent events."""
        return await context.reply(request, partial(GenerateResponder, always_stream=True))

    @generating("/", reply=list[shapes.Generated | shapes.Results])
    async def generate_in_list(request: Request) -> Response:
        """The same as `/generate`, but an unstreamed result is wrapped in a list, as in TGI."""
        return await context.reply(request, partial(GenerateResponder, in_list=True))

    return [router]
