from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from gateway import __version__
from gateway.api import status
from gateway.api.body import BodyReader
from gateway.api.encoding import json_response
from gateway.api.errors import error_body, error_response
from gateway.api.middleware import Frame
from gateway.api.tgi import routes as tgi
from gateway.errors import GatewayError, InvalidRequest
from gateway.generation.batch import Slots
from gateway.generation.model import Model


def create_app(model: Model) -> FastAPI:
    app = FastAPIOffline(  # Its /docs needs no CDN.
        title="triton-gateway",
        version=__version__,
        redoc_url=None,
        lifespan=lambda _: model.running(),
        exception_handlers={GatewayError: _refuse, HTTPException: _no_such_route},
    )
    app.add_middleware(Frame)
    app.include_router(tgi.routes(model, BodyReader(), Slots(model.settings.max_streams)))
    app.include_router(status.routes(model))
    return app


async def _refuse(_: Request, error: GatewayError) -> Response:
    return error_response(error)


async def _no_such_route(_: Request, error: HTTPException) -> Response:
    body = error_body(InvalidRequest(f"{error.detail}. GET /docs lists the routes."))
    return json_response(body, error.status_code, error.headers)
