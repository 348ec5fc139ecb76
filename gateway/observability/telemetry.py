"""The metrics, log line and trace span of one request. None of them has its prompt or output."""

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

# The current route's path pattern. The real path could hold a client's text.
route: ContextVar[str] = ContextVar("route", default="")
CANCELLED = "cancelled"
RESPONSES_PER_UPDATE = 32  # Token metrics are updated in bulk, because each update takes a lock.


def record_refusal(route_pattern: str, error: GatewayError) -> None:
    """Count and log a request that was refused before any generation started."""
    metrics.REQUESTS.labels(route_pattern, error.code).inc()
    log.info("refused", extra={"fields": {"route": route_pattern, "ending": error.code}})


class RequestTelemetry:
    """Measures one generation, and reports it when it ends."""

    def __init__(self, model: str, series: metrics.ModelMetrics, prompt_tokens: int) -> None:
        self._model, self._series, self._prompt_tokens = model, series, prompt_tokens
        self._route, self._request_id = route.get(), logs.request_id.get()
        self._start = self._last = monotonic()
        self._first_token_s: float | None = None
        self._tokens = self._tokens_counted = 0
        self._gaps_s: list[float] = []  # The gaps between responses, since the last update.
        self.cached_tokens: int | None = None
        self.replicas: list[str] = []
        self.span = tracing.TRACER.start_span("generate", kind=SpanKind.CLIENT)
        series.in_flight.inc()
        series.input_tokens.inc(prompt_tokens)

    def on_cached_tokens(self, tokens: int) -> None:
        """Record the backend's cache hit. A later request of the same generation does not count."""
        if self.cached_tokens is None:
            self.cached_tokens = tokens
            self._series.cached_tokens.inc(tokens)

    def on_tokens(self, tokens: Sequence[Token], generated: int) -> None:
        """Record one backend response. `generated` is the generation's token count so far."""
        series, now = self._series, monotonic()
        if self._first_token_s is None:
            self._first_token_s = now - self._start
            series.first_token.observe(self._first_token_s)
        else:
            self._gaps_s.append(now - self._last)
        self._last = now
        self._tokens = generated
        if len(self._gaps_s) == RESPONSES_PER_UPDATE:
            self._update_token_metrics()
        for token in tokens:
            if not (token.text or token.special or token.reasoning):
                series.held_tokens.inc()

    def end(self, ending: Finish | GatewayError | None) -> None:
        """Report the generation. `ending` is None if it was cancelled."""
        fields: dict[str, Any] = {
            "route": self._route,
            "model": self._model,
            "replica": ",".join(self.replicas),
            "ending": CANCELLED,
            "matched_stop": None,
            "input_tokens": self._prompt_tokens,
            "cached_tokens": self.cached_tokens,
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
        self._update_token_metrics()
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

    def _update_token_metrics(self) -> None:
        self._series.output_tokens.inc(max(self._tokens - self._tokens_counted, 0))
        self._series.between_tokens.observe_all(self._gaps_s)
        self._tokens_counted, self._gaps_s = self._tokens, []
