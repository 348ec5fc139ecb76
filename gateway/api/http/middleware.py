"""Pure ASGI, because Starlette's `BaseHTTPMiddleware` hides disconnects."""

import logging
import re
import secrets

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway import logs
from gateway.api.http.errors import error_response
from gateway.errors import GatewayError
from gateway.observability import metrics, telemetry

log = logging.getLogger(__name__)

PLAIN_TOKEN = re.compile(r"[A-Za-z0-9._:-]{1,128}")


class RequestIdMiddleware:
    """Gives each request its id, and a reply with that id whatever goes wrong."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if PLAIN_TOKEN.fullmatch(given) else secrets.token_hex(12)
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                headers = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
                message = {**message, "headers": headers}
            await send(message)

        outer = logs.request_id.set(request_id)
        try:
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception:
            log.exception("Failed on a request")
            if not started:
                metrics.REQUESTS.labels(telemetry.route.get(), GatewayError.code).inc()
                failure = error_response(
                    scope["path"], GatewayError("The gateway failed. Its log has the cause.")
                )
                await failure(scope, receive, send_with_id)
        finally:
            logs.request_id.reset(outer)
