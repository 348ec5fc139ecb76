"""OpenTelemetry tracing, configured by the standard `OTEL_*` variables and off without them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from opentelemetry import propagate, trace

from gateway import __version__
from gateway.request import EmbedRequest, GenerateRequest, Request

log = logging.getLogger(__name__)

TRACER = trace.get_tracer("triton-gateway", __version__)
PROVIDER = "nvidia.triton"
ENDPOINTS = ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"]
PROTOCOLS = ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"]


def start_span(model: str, request: Request, start_ns: int, *, is_chat: bool) -> trace.Span:
    """A generation's span, named and described by OpenTelemetry's conventions for generative AI."""
    operation = "chat" if is_chat else "text_completion"
    if isinstance(request, EmbedRequest):
        operation = "embeddings"
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": PROVIDER,
        "gen_ai.request.model": model,
    }
    name, kind = f"{operation} {model}", trace.SpanKind.CLIENT
    span = TRACER.start_span(name, kind=kind, attributes=attributes, start_time=start_ns)
    if span.is_recording() and isinstance(request, GenerateRequest):
        sampling = request.sampling
        span.set_attribute("gen_ai.request.max_tokens", request.rules.max_new_tokens)
        span.set_attribute("gen_ai.request.temperature", sampling.temperature if sampling else 0.0)
        span.set_attribute("gen_ai.request.top_p", sampling.top_p if sampling else 1.0)
    return span


def end_span(span: trace.Span, fields: dict[str, Any], *, is_error: bool) -> None:
    """End a generation's span, given the fields of its log line."""
    host, _, port = fields["replica"].rpartition(",")[2].rpartition(":")
    attributes = {
        "gen_ai.response.model": fields["model"],
        "gen_ai.response.finish_reasons": [fields["ending"]],
        "gen_ai.usage.input_tokens": fields["input_tokens"],
        "gen_ai.usage.output_tokens": fields["output_tokens"],
        "gen_ai.usage.cache_read.input_tokens": fields["cached_tokens"],
        "server.address": host.strip("[]") or None,
        "server.port": int(port) if port else None,
        "error.type": fields["ending"] if is_error else None,
    }
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if is_error:
        span.set_status(trace.StatusCode.ERROR, fields["ending"])
    span.end()


def headers_for(span: trace.Span) -> list[tuple[str, str]]:
    """The W3C trace headers, such as `traceparent`, that let Triton join this span's trace."""
    headers: dict[str, str] = {}
    if span.get_span_context().is_valid:
        propagate.inject(headers, trace.set_span_in_context(span))
    return list(headers.items())


@contextmanager
def exporting() -> Iterator[None]:
    """Export spans while the context is open, and flush the remaining ones when it closes."""
    if not (exporters := _exporters()):
        yield
        return
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if "service.name" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        os.environ.setdefault("OTEL_SERVICE_NAME", "triton-gateway")
    provider = TracerProvider(resource=Resource.create(), shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter.load()()))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


def _exporters() -> list[EntryPoint]:
    asked = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _first_set(ENDPOINTS) else "none")
    if asked == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return []
    otlp = "otlp_proto_grpc" if _first_set(PROTOCOLS) == "grpc" else "otlp_proto_http"
    names = [otlp if name.strip() == "otlp" else name.strip() for name in asked.split(",")]
    installed = entry_points(group="opentelemetry_traces_exporter")
    # A missing exporter is only a warning, because a platform may set OTEL_* for every pod.
    if missing := set(names) - installed.names:
        log.warning(
            "No traces are sent: the exporter %s is not installed (see the otel extra).",
            min(missing),
        )
        return []
    return [installed[name] for name in names]


def _first_set(variables: list[str]) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)
