"""OpenTelemetry tracing, configured by the standard `OTEL_*` variables and off without them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points

from opentelemetry import propagate, trace

from gateway import __version__

log = logging.getLogger(__name__)

TRACER = trace.get_tracer("triton-gateway", __version__)
ENDPOINTS = ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"]
PROTOCOLS = ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"]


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
