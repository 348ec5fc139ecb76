"""The health, metrics and info routes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from fastapi import Query, Request, Response
from fastapi.responses import PlainTextResponse
from typing_extensions import TypedDict

from gateway import __version__, request_context
from gateway.api.common.app_context import AppContext
from gateway.api.common.auth import authenticate
from gateway.api.common.router import Router
from gateway.chat.reply.syntax.tagged_arguments import KEY
from gateway.chat.reply.tool_format import ToolFormat
from gateway.errors import BackendUnavailable, Unauthorized
from gateway.model.model import Model
from gateway.model.registry import NO_MODEL_YET, ModelRegistry
from gateway.observability import metrics

# Health probes and metrics are polled constantly, so traces and the request log leave them out.
PROBE_PATHS = {"/health", "/live", "/metrics", "/v2/health/ready", "/v2/health/live"}
SCRAPES = ThreadPoolExecutor(1)  # Many series take long to write out, which must stall no stream.


class Status(TypedDict):
    """The reply of a health probe that succeeded."""

    status: Literal["ok"]


class LimitsInfo(TypedDict):
    """A model's token limits. Null means that none is known."""

    max_total_tokens: int | None
    max_input_tokens: int | None


class ToolFormatInfo(TypedDict):
    """How a model's tool calls are read: their syntax, and the markup around and inside them."""

    syntax: str
    openers: list[str]
    delimiters: list[str]
    closers: list[str]


class ModelInfo(TypedDict):
    """A served model. `dialect` is its kind of Triton backend, and `abilities` what that supports.

    `triton_model` and `tokenizer` are null for a named API key, as only operators may see them.
    """

    name: str
    served_names: list[str]
    adapter_of: str | None
    triton_model: str | None
    tokenizer: str | None
    dialect: str | None
    release: str | None
    limits: LimitsInfo
    eos_token_ids: list[int]
    sampling_defaults: dict[str, Any]
    tool_parser: str | None
    reasoning_parser: str | None
    tool_format: ToolFormatInfo | None
    reasoning_tags: list[str] | None
    abilities: list[str]
    missing_abilities: dict[str, str]
    warnings: list[str]
    replicas_ready: int


class Info(TypedDict):
    """The gateway's version and the models that it serves."""

    version: str
    models: list[ModelInfo]


def routers(context: AppContext) -> list[Router]:
    probes, reports = Router(tags=["Status"], needs_key=False), Router(tags=["Status"])

    @probes.get("/v2/health/ready", include_in_schema=False)
    @probes.head("/health", include_in_schema=False)
    @probes.get("/health", responses=probes.error_responses("unknown_model", "backend_unavailable"))
    async def health(request: Request, name: str | None = Query(None, alias="model")) -> Status:
        """Readiness: 200 if any model, or the one named, has a ready replica. Otherwise 503.

        Naming a model requires an API key, if the gateway has keys.
        """
        if name is None and any(r.is_ready for m in context.all_models for r in m.fleet.replicas):
            return {"status": "ok"}
        if name is None and context.keyring:
            raise BackendUnavailable("No model is ready. The gateway's log says why.")
        authenticate(request)
        context.models_for(request).named(name).fleet.ready_replica()
        return {"status": "ok"}

    @probes.get("/v2/health/live", include_in_schema=False)
    @probes.head("/live", include_in_schema=False)
    @probes.get("/live")
    async def live() -> Status:
        """Liveness: 200 for as long as the process runs."""
        return {"status": "ok"}

    @reports.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        """Metrics in the Prometheus text format, summed over all workers."""
        if not request_context.current().is_operator:
            raise Unauthorized(
                "/metrics shows every key's usage, so a named key does not open it. Send an "
                "--api-key value, or start the gateway with --metrics-port and read it there."
            )
        return await metrics_response(context)

    @reports.get("/info")
    async def info(request: Request) -> Info:
        """The gateway's version, and each model's backend, token limits and supported features."""
        if not (models := context.models_for(request)):
            raise BackendUnavailable(NO_MODEL_YET)
        return {"version": __version__, "models": [_model_info(model, models) for model in models]}

    return [reports, probes]


async def metrics_response(context: AppContext) -> Response:
    ready = {
        model.names[0]: {replica.address: replica.is_ready for replica in model.fleet.replicas}
        for model in context.all_models.base_models
    }
    text = await asyncio.wrap_future(SCRAPES.submit(metrics.exposition, ready))
    return Response(text, media_type="text/plain; version=0.0.4")


def _model_info(model: Model, visible: ModelRegistry) -> ModelInfo:
    is_operator = request_context.current().is_operator
    dialects = model.fleet.dialects
    dialect = dialects[0] if dialects else None
    replicas_ready = sum(replica.is_ready for replica in model.fleet.replicas)
    warnings = [*model.warnings, *(warning for d in dialects for warning in d.warnings)]
    missing = dialect.missing if dialect else {}
    if model.adapter:
        problems = (d.adapter_problems.get(model.adapter.name) for d in dialects)
        warnings += filter(None, problems)
    if not replicas_ready:
        warnings.append(str(model.fleet.unavailable()))
    return {
        "name": model.names[0],
        "served_names": model.names,
        "adapter_of": visible.base_name_of(model),
        "triton_model": model.settings.model if is_operator else None,
        "tokenizer": model.settings.tokenizer if is_operator else None,
        "dialect": dialect.name if dialect else None,
        "release": dialect.release if dialect else None,
        "limits": {
            "max_total_tokens": model.limits.max_total_tokens,
            "max_input_tokens": model.limits.max_input_tokens,
        },
        "eos_token_ids": list(model.tokenizer.end_ids),
        "sampling_defaults": model.sampling_defaults(),
        "tool_parser": model.chat.tool_parser,
        "reasoning_parser": model.chat.reasoning_parser,
        "tool_format": _described(model.chat.tool_format),
        "reasoning_tags": [tags.open, tags.close] if (tags := model.chat.reasoning_tags) else None,
        "abilities": model.abilities,
        "missing_abilities": {k: why for k, why in missing.items() if k not in model.abilities},
        "warnings": warnings,
        "replicas_ready": replicas_ready,
    }


def _described(tool_format: ToolFormat | None) -> ToolFormatInfo | None:
    if not tool_format:
        return None
    return {
        "syntax": tool_format.syntax.name,
        "openers": list(tool_format.openers),
        "delimiters": [text.replace(KEY, "KEY") for text in tool_format.syntax.delimiters if text],
        "closers": list(tool_format.closers),
    }
