from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from gateway import __version__
from gateway.api import playground, status, tokenize
from gateway.api.door import Door
from gateway.api.errors import error_response
from gateway.api.middleware import Frame
from gateway.api.openai import routes as openai
from gateway.api.shutdown import SHUTDOWN_GRACE_S, drain_on_signal
from gateway.api.tgi import routes as tgi
from gateway.errors import GatewayError, InvalidRequest
from gateway.generation.admission import Admission
from gateway.generation.models import Models
from gateway.settings import Settings


def create_app(settings: Settings, models: Models) -> FastAPI:
    door = Door(models, Admission(settings.max_streams))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        drain_on_signal(door.admission, SHUTDOWN_GRACE_S)
        async with AsyncExitStack() as stack:
            for model in models:
                await stack.enter_async_context(model.running())
            yield

    app = FastAPIOffline(  # Its /docs needs no CDN.
        title="triton-gateway",
        version=__version__,
        redoc_url=None,
        lifespan=lifespan,
        exception_handlers={GatewayError: _refuse, HTTPException: _no_such_route},
    )
    app.add_middleware(Frame)
    for part in (tgi, openai, tokenize, status):
        app.include_router(part.routes(door))
    if settings.playground:
        app.include_router(playground.routes(door))
    return app


async def _refuse(request: Request, error: GatewayError) -> Response:
    return error_response(request.scope["path"], error)


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    response = await _refuse(
        request, InvalidRequest(f"{error.detail}. GET /docs lists the routes.")
    )
    response.status_code = error.status_code
    response.headers.update(error.headers or {})
    return response
