"""`--metrics-port`: a second port, on which a scraper reads `/metrics` with no API key."""

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.common.app_context import AppContext
from gateway.api.status.routes import metrics_response


class MetricsPort:
    """Answers every request that arrives on that port, so that none reaches another route."""

    def __init__(self, app: ASGIApp, context: AppContext, port: int) -> None:
        self._app, self._context, self._port = app, context, port

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and scope["server"][1] == self._port:
            answer = (
                metrics_response(self._context)
                if scope["path"] == "/metrics"
                else PlainTextResponse("This port serves only /metrics.\n", 404)
            )
        await answer(scope, receive, send)
