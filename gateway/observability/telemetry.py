"""The metrics, log line and trace span of one request. None of them has its prompt or output."""

import logging
import re
from collections.abc import Sequence
from time import monotonic, time_ns
from typing import Any

from opentelemetry.trace import Span, SpanKind, StatusCode, get_current_span

from gateway import logs
from gateway.errors import GatewayError, InvalidRequest
from gateway.observability import metrics, request_record, tracing
from gateway.stream import Finish, Token

log = logging.getLogger("gateway.requests")

CANCELLED = "cancelled"
RESPONSES_PER_UPDATE = 32  # Token metrics are updated in bulk, because each update takes a lock.
# The end of a message that may hold a client's text: a quotation, or what a sentence's colon
# introduces, such as a template's or a grammar compiler's own error.
QUOTATION = re.compile(r"""(?:(?<!\w)['"\[{]|\n|( \w+): ).*""", re.DOTALL)
LONGEST_REASON = 300


def record_refusal(route_pattern: str, error: GatewayError | None) -> None:
    """Count and log a request that ended before it could generate. None: its client left."""
    record, ending = request_record.current(), error.code if error else CANCELLED
    record.is_reported = True
    metrics.REQUESTS.labels(route_pattern, ending).inc()
    reason = str(error or "The connection closed.")[:LONGEST_REASON]
    if isinstance(error, InvalidRequest):
        reason = QUOTATION.sub(r"\1...", reason)
    times = record.times()
    fields = {"route": route_pattern, "model": record.model, "key": record.key, "ending": ending}
    log.info("refused", extra={"fields": fields | {"reason": reason} | times})
    _describe(get_current_span(), {"key": record.key, "ending": ending} | times)


def _describe(span: Span, fields: dict[str, Any]) -> None:
    if span.is_recording():
        span.set_attributes({f"gateway.{k}": v for k, v in fields.items() if v is not None})


class RequestTelemetry:
    """Measures one generation, and reports it when it ends."""

    def __init__(self, model: str, series: metrics.ModelMetrics, prompt_tokens: int) -> None:
        self._model, self._series, self._prompt_tokens = model, series, prompt_tokens
        self._record, self._request_id = request_record.current(), logs.request_id.get()
        self._record.is_reported = True
        self._start = self._last = monotonic()
        self._first_token_at: float | None = None
        self._tokens = self._tokens_counted = 0
        self._gaps_s: list[float] = []  # The gaps between responses, since the last update.
        self.cached_tokens: int | None = None
        self.replicas: list[str] = []
        began = time_ns() - round((self._start - self._record.first_byte_at) * 1e9)
        self.span = tracing.TRACER.start_span("generate", kind=SpanKind.CLIENT, start_time=began)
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
        if self._first_token_at is None:
            self._first_token_at = now
            series.first_token.observe(now - self._start)
            self._charge(self._prompt_tokens, 0)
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
        record, times = self._record, self._times()
        fields: dict[str, Any] = {
            "route": record.route,
            "model": self._model,
            "key": record.key,
            "replica": ",".join(self.replicas),
            "ending": CANCELLED,
            "matched_stop": None,
            "input_tokens": self._prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "output_tokens": self._tokens,
            **times,
        }
        if isinstance(ending, Finish):
            fields |= {"ending": ending.reason, "matched_stop": ending.matched_stop}
            fields["input_tokens"] = ending.prompt_tokens
            # Only the backend knows how many tokens an image takes.
            self._charge(max(ending.prompt_tokens - self._prompt_tokens, 0), 0)
        elif ending:
            fields |= {"ending": ending.code, "matched_stop": getattr(ending, "stop", None)}
            self.span.set_status(StatusCode.ERROR, ending.code)
        if ending is None and self._first_token_at is None:
            self._charge(self._prompt_tokens, 0)  # The backend had the prompt when the client left.
        self._update_token_metrics()
        self._series.in_flight.dec()
        metrics.REQUESTS.labels(record.route, fields["ending"]).inc()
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
        _describe(self.span, {"key": record.key} | times)
        self.span.end()

    def _times(self) -> dict[str, float | None]:
        if self._first_token_at is None:
            return self._record.times(first_token=self._start) | {"first_token_s": None}
        return self._record.times(first_token=self._start, generation=self._first_token_at)

    def _update_token_metrics(self) -> None:
        new_tokens = max(self._tokens - self._tokens_counted, 0)
        self._series.output_tokens.inc(new_tokens)
        self._charge(0, new_tokens)
        self._series.between_tokens.observe_all(self._gaps_s)
        self._tokens_counted, self._gaps_s = self._tokens, []

    def _charge(self, input_tokens: int, output_tokens: int) -> None:
        if self._record.charge:
            self._record.charge(self._model, input_tokens, output_tokens)
