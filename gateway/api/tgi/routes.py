from functools import partial

from fastapi import APIRouter, Request, Response

from gateway.api.http import openapi
from gateway.api.http.context import AppContext
from gateway.api.http.errors import Error
from gateway.api.params.fields import MAX_GENERATIONS
from gateway.api.tgi import responses
from gateway.api.tgi.params import body_schema
from gateway.api.tgi.responder import GenerateResponder

EXAMPLE = {"inputs": "1, 2, 3, 4,", "parameters": {"max_new_tokens": 40, "stop": [" 8"]}}


def routes(context: AppContext) -> APIRouter:
    router = APIRouter(tags=["Generate"])
    body = body_schema()
    batch = {"type": "array", "items": body_schema(), "minItems": 1, "maxItems": MAX_GENERATIONS}
    body["properties"]["requests"] = batch
    generating = partial(
        router.post,
        responses={200: {"content": openapi.event_stream(responses.Event | Error)}}
        | openapi.errors(),
        openapi_extra=openapi.request_body(body, EXAMPLE),
    )

    @generating("/generate", response_model=responses.Generated | responses.Results)
    async def generate(request: Request) -> Response:
        """Generate text for one prompt, or for each of `requests`; with `stream`, as events."""
        return await context.reply(request, GenerateResponder)

    @generating("/generate_stream", response_class=Response)
    async def generate_stream(request: Request) -> Response:
        """As `/generate`, always streamed."""
        return await context.reply(request, partial(GenerateResponder, always_stream=True))

    @generating("/", response_model=list[responses.Generated | responses.Results])
    async def generate_in_list(request: Request) -> Response:
        """As `/generate`, with an unstreamed result in a list, as Hugging Face's clients expect."""
        return await context.reply(request, partial(GenerateResponder, in_list=True))

    return router
