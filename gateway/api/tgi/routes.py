from functools import partial

from fastapi import APIRouter, Request, Response

from gateway.api import openapi
from gateway.api.door import Door
from gateway.api.errors import Error
from gateway.api.tgi import shapes
from gateway.api.tgi.call import GenerateCall
from gateway.api.tgi.parameters import body_schema
from gateway.api.validation import MAX_GENERATIONS

EXAMPLE = {"inputs": "1, 2, 3, 4,", "parameters": {"max_new_tokens": 40, "stop": [" 8"]}}


def routes(door: Door) -> APIRouter:
    router = APIRouter(tags=["Generate"])
    body = body_schema()
    batch = {"type": "array", "items": body_schema(), "minItems": 1, "maxItems": MAX_GENERATIONS}
    body["properties"]["requests"] = batch
    generating = partial(
        router.post,
        responses={200: {"content": openapi.event_stream(shapes.Event | Error)}} | openapi.errors(),
        openapi_extra=openapi.request_body(body, EXAMPLE),
    )

    @generating("/generate", response_model=shapes.Generated | shapes.Results)
    async def generate(request: Request) -> Response:
        """Generate text for one prompt, or for each of `requests`; with `stream`, as events."""
        return await door.reply(request, GenerateCall)

    @generating("/generate_stream", response_class=Response)
    async def generate_stream(request: Request) -> Response:
        """As `/generate`, always streamed."""
        return await door.reply(request, partial(GenerateCall, always_stream=True))

    @generating("/", response_model=list[shapes.Generated | shapes.Results])
    async def generate_in_list(request: Request) -> Response:
        """As `/generate`, with an unstreamed result in a list, as Hugging Face's clients expect."""
        return await door.reply(request, partial(GenerateCall, in_list=True))

    return router
