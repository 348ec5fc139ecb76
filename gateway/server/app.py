"""The FastAPI application of one worker process."""

from collections.abc import Iterator
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.routing import Match

from gateway import __version__, api
from gateway.api.common.app_context import AppContext
from gateway.api.common.auth import with_security
from gateway.api.common.router import Router, envelope_for
from gateway.api.status.routes import PROBE_PATHS
from gateway.config.file import ConfigFile
from gateway.errors import GatewayError, InvalidRequest, UnknownRoute
from gateway.observability.telemetry import record_refusal
from gateway.server.handover import FromParent
from gateway.server.lifespan import lifespan
from gateway.server.middleware import MetricsPort, RequestMiddleware
from gateway.server.served import Served

DOCS_ASSETS = "static-offline-docs"  # The gateway serves Swagger UI's files itself, with no CDN.
EXPOSED_HEADERS = ["x-request-id", "request-id", "x-should-retry", "retry-after"] + [
    f"x-ratelimit-{figure}-{unit}"
    for figure in ("limit", "remaining", "reset")
    for unit in ("requests", "tokens")
]


def create_app(
    config: Served, origin: ConfigFile | FromParent | None = None, metrics_port: int | None = None
) -> FastAPI:
    """Build the FastAPI app. It reloads its config whenever `origin` has a new one."""
    settings = config.settings
    store_socket = origin.store_socket if isinstance(origin, FromParent) else None
    context = AppContext(settings, config.models, config.keyring, store_socket)
    app = FastAPI(
        title="triton-gateway",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        # Starlette's trailing-slash redirects are absolute, and lose a proxy's scheme and prefix.
        redirect_slashes=False,
        servers=[{"url": "."}],
        # Naming the Generate tag here makes /docs show its routes first.
        openapi_tags=[{"name": "Generate"}],
        lifespan=lambda _: lifespan(context, config, origin),
        exception_handlers={GatewayError: _on_refusal, HTTPException: _on_unknown_route},
        telemetry={
            "operation_spans": False,
            "exclude": lambda scope: scope.get("path") in PROBE_PATHS,
        },
    )
    if settings.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in settings.cors_origin],
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=EXPOSED_HEADERS,
        )
    app.add_middleware(RequestMiddleware, context=context)
    if metrics_port:
        app.add_middleware(MetricsPort, context=context, port=metrics_port)
    app.state.context, app.state.routers = context, list(_routers(context))
    for router in app.state.routers:
        for route in router.routes:
            if not router.needs_key:
                route.openapi_extra = {"security": []}
        # `include_router` would match each request against a router's routes several times.
        app.router.routes += router.routes
    _add_docs_page(app)
    document = app.openapi
    app.openapi = lambda: with_security(document()) if context.keyring else document()  # type: ignore[method-assign]
    return app


def _add_docs_page(app: FastAPI) -> None:
    """Add the Swagger UI page at /docs, with relative links that work under a proxy's prefix."""
    app.mount(f"/{DOCS_ASSETS}", StaticFiles(directory=str(files("fastapi_offline") / "static")))

    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        return get_swagger_ui_html(
            title=app.title,
            openapi_url="openapi.json",
            swagger_js_url=f"{DOCS_ASSETS}/swagger-ui-bundle.js",
            swagger_css_url=f"{DOCS_ASSETS}/swagger-ui.css",
            swagger_favicon_url=f"{DOCS_ASSETS}/favicon.png",
        )


def _routers(context: AppContext) -> Iterator[Router]:
    """The routers of every folder in `api/` that has a `routes.py`."""
    for file in sorted(Path(api.__file__).parent.glob("*/routes.py")):
        yield from import_module(f"{api.__name__}.{file.parent.name}.routes").routers(context)


async def _on_refusal(request: Request, error: GatewayError) -> Response:
    if request.scope["path"] not in PROBE_PATHS:
        record_refusal(request.scope["route"].path_format, error)
    return envelope_for(request.scope).response(error)


async def _on_unknown_route(request: Request, error: HTTPException) -> Response:
    if error.status_code == 404 and (location := _without_trailing_slash(request)):
        return RedirectResponse(location)
    if "sec-websocket-key" in request.headers:
        # Codex offers a WebSocket first. It retries on any other status, but on 426 uses HTTP.
        error = HTTPException(426, "The gateway has no WebSocket. Use HTTP")
    kind = UnknownRoute if error.status_code == 404 else InvalidRequest
    refusal = kind(f"{error.detail}. {_route_list(request.app.state.routers)}")
    response = envelope_for(request.scope).response(refusal)
    response.status_code = error.status_code
    response.headers.update(error.headers or {})
    return response


def _without_trailing_slash(request: Request) -> str | None:
    """A relative link to the request's path without trailing slashes, if that path is a route."""
    given: str = request.scope["path"]
    path, query = given.rstrip("/"), request.scope["query_string"].decode("latin-1")
    scope = {**request.scope, "path": path}
    if path == given or all(route.matches(scope)[0] is Match.NONE for route in request.app.routes):
        return None
    link = "../" * (len(given) - len(path)) + quote(path.rpartition("/")[2])
    return f"{link}?{query}" if query else link


def _route_list(routers: list[Router]) -> str:
    routes = [r for router in routers for r in router.routes if isinstance(r, APIRoute)]

    def paths(method: str) -> str:
        listed = (r for r in routes if r.include_in_schema and method in (r.methods or ()))
        return ", ".join(sorted(route.path_format for route in listed))

    return f"POST goes to {paths('POST')}. GET goes to {paths('GET')}. GET /docs describes them."
