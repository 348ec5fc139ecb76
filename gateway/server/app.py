from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from gateway import __version__
from gateway.api import playground, status, tokenize
from gateway.api.http.auth import key_check
from gateway.api.http.context import AppContext
from gateway.api.http.errors import error_response
from gateway.api.http.middleware import RequestIdMiddleware
from gateway.api.openai import routes as openai
from gateway.api.tgi import routes as tgi
from gateway.api.v2 import routes as v2
from gateway.errors import GatewayError, InvalidRequest
from gateway.generation.admission import Admission
from gateway.model.registry import ModelRegistry
from gateway.observability import tracing
from gateway.observability.telemetry import record_refusal
from gateway.server.shutdown import drain_on_signal
from gateway.settings import Settings

PROBES = {"/health", "/live", "/metrics", "/v2/health/ready", "/v2/health/live"}


def create_app(settings: Settings, models: ModelRegistry) -> FastAPI:
    context = AppContext(models, Admission(settings.max_streams))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        drain_on_signal(context.admission, settings.shutdown_grace)
        async with AsyncExitStack() as stack:
            stack.enter_context(tracing.exporting())
            for model in models:
                await stack.enter_async_context(model.running())
            yield

    app = FastAPIOffline(  # Its /docs needs no CDN.
        title="triton-gateway",
        version=__version__,
        redoc_url=None,
        lifespan=lifespan,
        exception_handlers={GatewayError: _refuse, HTTPException: _no_such_route},
        telemetry={"operation_spans": False, "exclude": lambda scope: scope.get("path") in PROBES},
    )
    if settings.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in settings.cors_origin],
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "x-should-retry", "retry-after"],
        )
    app.add_middleware(RequestIdMiddleware)
    for part in (tgi, openai, v2, tokenize, status, *[playground] * settings.playground):
        app.include_router(part.routes(context), dependencies=key_check(settings.api_key))
    app.include_router(status.probes(context))
    if settings.playground:
        app.include_router(playground.page())
    return app


async def _refuse(request: Request, error: GatewayError) -> Response:
    if request.scope["path"] not in PROBES:
        record_refusal(request.scope["route"].path_format, error)
    return error_response(request.scope["path"], error)


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    refusal = InvalidRequest(
        f"{error.detail}. OpenAI's routes start with /v1, and /docs lists all."
    )
    response = error_response(request.scope["path"], refusal)
    response.status_code = error.status_code
    response.headers.update(error.headers or {})
    return response
