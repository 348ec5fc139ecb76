"""The routes of Triton's HTTP API: its generate extension, and model metadata and readiness."""

from functools import partial
from typing import Any

from fastapi import HTTPException, Request, Response

from gateway import __version__
from gateway.api.common.app_context import AppContext
from gateway.api.common.errors import Error
from gateway.api.common.router import Router
from gateway.api.triton.metadata import check_is_newest, model_config, model_metadata
from gateway.api.triton.params import body_schema
from gateway.api.triton.responder import TritonOutput, TritonResponder, model_for
from gateway.model.model import Model

EXAMPLE = {"text_input": "1, 2, 3, 4,", "max_tokens": 20}


def routers(context: AppContext) -> list[Router]:
    router = Router(prefix="/v2", tags=["Triton"])
    post = partial(router.post_json, body=body_schema(), example=EXAMPLE)
    event = TritonOutput | Error
    errors = router.error_responses("unknown_model", "backend_unavailable")

    async def model_in_path(request: Request) -> Model:
        model = model_for(context.models_for(request), request.path_params["name"])
        if "version" in request.path_params:
            await check_is_newest(model, str(request.path_params["version"]))
        return model

    async def reply(request: Request, name: str, stream: bool) -> Response:
        version = str(request.path_params.get("version", 1))
        if "version" in request.path_params:
            await model_in_path(request)
        return await context.reply(
            request, partial(TritonResponder, name=name, version=version, stream=stream)
        )

    # The versioned routes must be matched first, because a model name may contain slashes.
    @post("/models/{name:path}/versions/{version:int}/generate", reply=TritonOutput)
    async def generate_with_version(request: Request, name: str, version: int) -> Response:
        """Generate text. The path's version must be the model's newest."""
        return await reply(request, name, stream=False)

    @post("/models/{name:path}/versions/{version:int}/generate_stream", event=event)
    async def generate_stream_with_version(request: Request, name: str, version: int) -> Response:
        """Stream text. The path's version must be the model's newest."""
        return await reply(request, name, stream=True)

    @post("/models/{name:path}/generate", reply=TritonOutput)
    async def generate(request: Request, name: str) -> Response:
        """Generate text as Triton's own generate route does, and add a finish reason."""
        return await reply(request, name, stream=False)

    @post("/models/{name:path}/generate_stream", event=event)
    async def generate_stream(request: Request, name: str) -> Response:
        """Stream text as Triton's own generate_stream route does, with an event per token."""
        return await reply(request, name, stream=True)

    @router.get("/models/{name:path}/ready", response_class=Response, responses=errors)
    @router.get("/models/{name:path}/versions/{version:int}/ready", include_in_schema=False)
    async def model_ready(request: Request, name: str) -> Response:
        """200 with an empty body if the model has a ready replica. Otherwise 503."""
        (await model_in_path(request)).fleet.ready_replica()
        return Response()

    @router.get("")
    async def server_metadata() -> dict[str, Any]:
        """The server's name and version, and which of Triton's protocol extensions it has."""
        extensions = ["generate", "model_configuration"]
        return {"name": "triton-gateway", "version": __version__, "extensions": extensions}

    @router.get("/models/{name:path}/config", responses=errors)
    @router.get("/models/{name:path}/versions/{version:int}/config", include_in_schema=False)
    async def config(request: Request, name: str) -> dict[str, Any]:
        """The config of the Triton model behind the gateway, without its parameters."""
        return model_config(await model_in_path(request), name)

    # A model's name may contain slashes, so the metadata route fits any path and must come last.
    @router.get("/models/{name:path}", responses=errors)
    @router.get("/models/{name:path}/versions/{version:int}", include_in_schema=False)
    async def metadata(request: Request, name: str) -> dict[str, Any]:
        """The versions and tensors of the Triton model behind the gateway."""
        if name.endswith(("/generate", "/generate_stream")):
            raise HTTPException(405, headers={"allow": "POST"})
        return await model_metadata(await model_in_path(request), name)

    return [router]
