from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from gateway import __version__
from gateway.api import status
from gateway.api.body import BodyReader
from gateway.api.encoding import json_response
from gateway.api.errors import error_body, error_response
from gateway.api.middleware import Frame
from gateway.api.shutdown import SHUTDOWN_GRACE_S, drain_on_signal
from gateway.api.tgi import routes as tgi
from gateway.errors import GatewayError, InvalidRequest
from gateway.generation.admission import Admission
from gateway.generation.model import Model


def create_app(model: Model) -> FastAPI:
    admission = Admission(model.settings.max_streams)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        drain_on_signal(admission, SHUTDOWN_GRACE_S)
        async with model.running():
            yield

    app = FastAPIOffline(  # Its /docs needs no CDN.
        title="triton-gateway",
        version=__version__,
        redoc_url=None,
        lifespan=lifespan,
        exception_handlers={GatewayError: _refuse, HTTPException: _no_such_route},
    )
    app.add_middleware(Frame)
    app.include_router(tgi.routes(model, BodyReader(), admission))
    app.include_router(status.routes(model))
    return app


async def _refuse(_: Request, error: GatewayError) -> Response:
    return error_response(error)


async def _no_such_route(_: Request, error: HTTPException) -> Response:
    body = error_body(InvalidRequest(f"{error.detail}. GET /docs lists the routes."))
    return json_response(body, error.status_code, error.headers)
