"""The routes of Triton's generate extension."""

from functools import partial
from typing import Any

from fastapi import Request, Response

from gateway.api.http import openapi
from gateway.api.http.context import AppContext
from gateway.api.http.errors import Error
from gateway.api.http.router import Router
from gateway.api.v2.params import body_schema
from gateway.api.v2.responder import Output, TritonResponder


def routers(context: AppContext) -> list[Router]:
    router = Router(prefix="/v2/models", tags=["Triton"])
    body = openapi.request_body(body_schema(), {"text_input": "1, 2, 3, 4,", "max_tokens": 20})
    events: dict[int | str, Any] = {200: {"content": openapi.event_stream(Output | Error)}}
    whole = partial(
        router.post, response_model=Output, responses=router.error_responses(), openapi_extra=body
    )
    streamed = partial(
        router.post,
        response_class=Response,
        responses=events | router.error_responses(),
        openapi_extra=body,
    )

    async def reply(request: Request, name: str, stream: bool) -> Response:
        version = str(request.path_params.get("version", 1))
        return await context.reply(
            request, partial(TritonResponder, name=name, version=version, stream=stream)
        )

    # The versioned routes must be matched first, because a model name may contain slashes.
    @whole("/{name:path}/versions/{version:int}/generate")
    async def generate_with_version(request: Request, name: str, version: int) -> Response:
        """Generate text. The path's model version is echoed, but the latest is used."""
        return await reply(request, name, stream=False)

    @streamed("/{name:path}/versions/{version:int}/generate_stream")
    async def generate_stream_with_version(request: Request, name: str, version: int) -> Response:
        """Stream text. The path's model version is echoed, but the latest is used."""
        return await reply(request, name, stream=True)

    @whole("/{name:path}/generate")
    async def generate(request: Request, name: str) -> Response:
        """Generate text as Triton's own generate route does, and add a finish reason."""
        return await reply(request, name, stream=False)

    @streamed("/{name:path}/generate_stream")
    async def generate_stream(request: Request, name: str) -> Response:
        """Stream text as Triton's own generate_stream route does, with an event per token."""
        return await reply(request, name, stream=True)

    return [router]
