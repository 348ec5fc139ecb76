"""The app's middleware, in plain ASGI because `BaseHTTPMiddleware` hides client disconnects."""

import logging
import re
import secrets

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway import request_context
from gateway.api.common.app_context import AppContext
from gateway.api.common.router import envelope_for
from gateway.api.status.routes import metrics_response
from gateway.errors import InternalError
from gateway.observability import metrics, telemetry
from gateway.request_context import ClientLeft, RequestContext
from gateway.server.protocol import FIRST_BYTE_AT

log = logging.getLogger(__name__)

PLAIN_TOKEN = re.compile(r"[A-Za-z0-9._:-]{1,128}")
ID_HEADERS = (b"x-request-id", b"request-id")  # Anthropic's SDKs read `request-id`.


class RequestMiddleware:
    """Gives each request its context, and its reply the headers there. A bug becomes a 500."""

    def __init__(self, app: ASGIApp, context: AppContext) -> None:
        self._app, self._worker = app, context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if PLAIN_TOKEN.fullmatch(given) else secrets.token_hex(12)
        started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                own = [(name, request_id.encode()) for name in ID_HEADERS]
                for name, value in context.reply_headers.items():
                    own.append((name.encode(), value.encode()))
                message = {**message, "headers": [*message.get("headers", ()), *own]}
            await send(message)

        address = scope["client"][0] if scope["client"] else None
        context = RequestContext(request_id, address, {"read": scope[FIRST_BYTE_AT]})
        context.max_wait_s = self._worker.settings.queue_timeout
        outer = request_context.CURRENT.set(context)
        self._worker.open_requests.add(context)
        try:
            await self._app(scope, receive, send_with_headers)
        except (ClientDisconnect, ClientLeft):
            if context.route and not context.is_logged:
                telemetry.record_refusal(context.route, None)
        except Exception:
            log.exception("Unexpected error in a request")
            if not started:
                metrics.REQUESTS.labels(context.route, InternalError.code).inc()
                failure = envelope_for(scope).response(InternalError())
                await failure(scope, receive, send_with_headers)
        finally:
            while context.on_end:
                context.on_end.pop()()
            context.fleets = ()
            self._worker.open_requests.discard(context)
            request_context.CURRENT.reset(outer)


class MetricsPort:
    """Answers every request to --metrics-port, which serves only `/metrics`, with no API key."""

    def __init__(self, app: ASGIApp, context: AppContext, port: int) -> None:
        self._app, self._context, self._port = app, context, port

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and scope["server"][1] == self._port:
            answer = (
                await metrics_response(self._context)
                if scope["path"] == "/metrics"
                else PlainTextResponse("This port serves only /metrics.\n", 404)
            )
        await answer(scope, receive, send)
