"""The metrics, log line and trace span of one request. None contains its prompt or output."""

import logging
import re
from collections.abc import Sequence
from itertools import pairwise
from time import monotonic, time_ns
from typing import Any

from opentelemetry.trace import Span, get_current_span

from gateway import request_context
from gateway.errors import GatewayError, InvalidRequest
from gateway.observability import metrics, tracing
from gateway.request import Request
from gateway.request_context import RequestContext
from gateway.stream import Finish, Token

log = logging.getLogger("gateway.requests")

CANCELLED = "cancelled"
# The timed phases of a request, in order. The `read` phase includes tokenizing.
PHASES = ("read", "grammar", "queue", "first_token", "generation")
FIELD_OF = {phase: f"{phase}_s" for phase in PHASES}
RESPONSES_PER_UPDATE = 32  # Token metrics are updated in bulk, because each update takes a lock.
# Matches the tail of an error message that may hold a client's text, and must not be logged: a
# quotation, or what follows a colon, such as a template's or a grammar compiler's own error.
QUOTATION = re.compile(r"""(?:(?<!\w)['"\[{]|\n|( \w+): ).*""", re.DOTALL)
LONGEST_REASON = 300


def record_refusal(route_pattern: str, error: GatewayError | None) -> None:
    """Count and log a request that ended before it could generate, by an error or a disconnect."""
    context, ending = request_context.current(), error.code if error else CANCELLED
    context.is_logged = True
    metrics.REQUESTS.labels(route_pattern, ending).inc()
    if error and context.key_name:
        metrics.KEY_REFUSALS.labels(context.key_name, ending).inc()
    reason = str(error or "The connection closed.")[:LONGEST_REASON]
    if isinstance(error, InvalidRequest):
        reason = QUOTATION.sub(r"\1...", reason)
    times, model, key = _seconds_in_phases(context), context.model_name, context.key_name
    fields = {"route": route_pattern, "model": model, "key": key, "ending": ending}
    log.info("refused", extra={"fields": fields | {"reason": reason} | times})
    _describe(get_current_span(), {"key": key, "ending": ending} | times)


def _seconds_in_phases(context: RequestContext, **more_starts: float) -> dict[str, float | None]:
    """The seconds that a request has spent in each phase (None if not reached) and in total."""
    now = monotonic()
    starts = {"read": now} | context.phase_starts | more_starts
    times: dict[str, float | None] = dict.fromkeys(FIELD_OF.values())
    for phase, (start, end) in zip(starts, pairwise([*starts.values(), now]), strict=True):
        times[FIELD_OF[phase]] = round(end - start, 3)
    return times | {"total_s": round(now - starts["read"], 3)}


def _describe(span: Span, fields: dict[str, Any]) -> None:
    if span.is_recording():
        span.set_attributes({f"gateway.{k}": v for k, v in fields.items() if v is not None})


class GenerationTelemetry:
    """Records one generation's metrics, log line and trace span, without affecting its reply."""

    def __init__(
        self, model: str, series: metrics.ModelMetrics, request: Request, *, is_chat: bool
    ) -> None:
        self._model, self._series = model, series
        self._prompt_tokens = prompt_tokens = len(request.prompt_ids)
        self._context = request_context.current()
        self._context.is_logged = True
        self._start = self._last = monotonic()
        self._first_token_at: float | None = None
        self._tokens = self._tokens_counted = 0
        # The times between Triton's responses that have not been added to the histogram yet.
        self._gaps_s: list[float] = []
        self._cached_tokens: int | None = None
        self._replicas: list[str] = []
        first_byte_at = self._context.phase_starts.get("read", self._start)
        began = time_ns() - round((self._start - first_byte_at) * 1e9)
        self.span = tracing.start_span(model, request, began, is_chat=is_chat)
        series.in_flight.inc()
        series.input_tokens.inc(prompt_tokens)

    def on_replica(self, address: str) -> None:
        self._replicas.append(address)

    def on_cached_tokens(self, tokens: int | None) -> None:
        """Record how many prompt tokens hit the KV cache, unless a count is already recorded."""
        if self._cached_tokens is None and tokens is not None:
            self._cached_tokens = tokens
            self._series.cached_tokens.inc(tokens)

    def on_tokens(self, tokens: Sequence[Token], generated: int) -> None:
        """Record one backend response. `generated` is the generation's token count so far."""
        series, now = self._series, monotonic()
        if self._first_token_at is None:
            self._first_token_at = now
            series.first_token.observe(now - self._start)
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
        """Record a generation's metrics, log line and span. `ending` is None if cancelled."""
        self._series.in_flight.dec()  # First, so that an error below cannot leave the gauge high.
        context, times = self._context, self._times()
        fields: dict[str, Any] = {
            "route": context.route,
            "model": self._model,
            "key": context.key_name,
            "replica": ",".join(self._replicas),
            "ending": CANCELLED,
            "matched_stop": None,
            "input_tokens": self._prompt_tokens,
            "cached_tokens": self._cached_tokens,
            "output_tokens": self._tokens,
            **times,
        }
        if isinstance(ending, Finish):
            fields |= {"ending": ending.reason, "matched_stop": ending.matched_stop}
            fields["input_tokens"] = ending.prompt_tokens
        elif ending:
            fields |= {"ending": ending.code, "matched_stop": getattr(ending, "stop", None)}
        self._update_token_metrics()
        metrics.REQUESTS.labels(context.route, fields["ending"]).inc()
        log.info("generated", extra={"fields": fields})
        if self.span.is_recording():
            _describe(self.span, {"key": fields["key"], "replicas": fields["replica"]} | times)
            tracing.end_span(self.span, fields, is_error=isinstance(ending, GatewayError))

    def _times(self) -> dict[str, float | None]:
        context, sent_at, first_token_at = self._context, self._start, self._first_token_at
        if first_token_at is None:
            return _seconds_in_phases(context, first_token=sent_at) | {"first_token_s": None}
        return _seconds_in_phases(context, first_token=sent_at, generation=first_token_at)

    def _update_token_metrics(self) -> None:
        self._series.output_tokens.inc(max(self._tokens - self._tokens_counted, 0))
        self._series.between_tokens.observe_all(self._gaps_s)
        self._tokens_counted, self._gaps_s = self._tokens, []
