"""What is kept of one request: metrics, a log line and a span. Never its prompt or output."""

import logging
from collections.abc import Sequence
from contextvars import ContextVar
from time import monotonic
from typing import Any

from opentelemetry.trace import SpanKind, StatusCode

from gateway import logs
from gateway.errors import GatewayError
from gateway.observability import metrics, tracing
from gateway.stream import Finish, Token

log = logging.getLogger("gateway.requests")

route: ContextVar[str] = ContextVar("route", default="")  # Its pattern, so none of a client's text.
CANCELLED = "cancelled"
COUNT_EVERY = 32  # Responses. A metric takes a lock, and with several workers writes to a file.


def record_refusal(route_pattern: str, error: GatewayError) -> None:
    metrics.REQUESTS.labels(route_pattern, error.code).inc()
    log.info("refused", extra={"fields": {"route": route_pattern, "ending": error.code}})


class RequestTelemetry:
    """One generation, from its start to its ending."""

    def __init__(self, model: str, series: metrics.ModelMetrics, prompt_tokens: int) -> None:
        self._model, self._series, self._prompt_tokens = model, series, prompt_tokens
        self._route, self._request_id = route.get(), logs.request_id.get()
        self._start = self._last = monotonic()
        self._first_token_s: float | None = None
        self._tokens = self._tokens_counted = 0
        self._gaps_s: list[float] = []  # Between the responses that are not yet counted.
        self.replicas: list[str] = []
        self.span = tracing.TRACER.start_span("generate", kind=SpanKind.CLIENT)
        series.in_flight.inc()
        series.input_tokens.inc(prompt_tokens)

    def on_tokens(self, tokens: Sequence[Token], generated: int) -> None:
        """`generated` is the count so far."""
        series, now = self._series, monotonic()
        if self._first_token_s is None:
            self._first_token_s = now - self._start
            series.first_token.observe(self._first_token_s)
        else:
            self._gaps_s.append(now - self._last)
        self._last = now
        self._tokens = generated
        if len(self._gaps_s) == COUNT_EVERY:
            self._count_tokens()
        for token in tokens:
            if not (token.text or token.special or token.reasoning):
                series.held_tokens.inc()

    def end(self, ending: Finish | GatewayError | None) -> None:
        """With `None` if the client left."""
        fields: dict[str, Any] = {
            "route": self._route,
            "model": self._model,
            "replica": ",".join(self.replicas),
            "ending": CANCELLED,
            "matched_stop": None,
            "input_tokens": self._prompt_tokens,
            "output_tokens": self._tokens,
            "first_token_s": self._first_token_s and round(self._first_token_s, 3),
            "total_s": round(monotonic() - self._start, 3),
        }
        if isinstance(ending, Finish):
            fields |= {"ending": ending.reason, "matched_stop": ending.matched_stop}
            fields["input_tokens"] = ending.prompt_tokens
        elif ending:
            fields |= {"ending": ending.code, "matched_stop": getattr(ending, "stop", None)}
            self.span.set_status(StatusCode.ERROR, ending.code)
        self._count_tokens()
        self._series.in_flight.dec()
        metrics.REQUESTS.labels(self._route, fields["ending"]).inc()
        log.info("generated", extra={"fields": fields, "request_id": self._request_id})
        self.span.set_attributes(
            {
                "gen_ai.request.model": self._model,
                "gen_ai.response.finish_reasons": [fields["ending"]],
                "gen_ai.usage.input_tokens": fields["input_tokens"],
                "gen_ai.usage.output_tokens": self._tokens,
                "server.address": fields["replica"],
            }
        )
        self.span.end()

    def _count_tokens(self) -> None:
        self._series.output_tokens.inc(max(self._tokens - self._tokens_counted, 0))
        self._series.between_tokens.observe_all(self._gaps_s)
        self._tokens_counted, self._gaps_s = self._tokens, []
