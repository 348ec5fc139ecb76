"""The health, metrics and info routes."""

from typing import Literal

from fastapi import Query, Response
from fastapi.responses import PlainTextResponse
from typing_extensions import TypedDict

from gateway import __version__
from gateway.api.http.context import AppContext
from gateway.api.http.router import Router
from gateway.model.model import Model
from gateway.observability import metrics

# Probes are polled constantly, so they are left out of traces and of the request log.
PROBE_PATHS = {"/health", "/live", "/metrics", "/v2/health/ready", "/v2/health/live"}


class Status(TypedDict):
    """The body of a probe that succeeded."""

    status: Literal["ok"]


class Limits(TypedDict):
    """A model's token limits. Null means that none is known."""

    max_total_tokens: int | None
    max_input_tokens: int | None


class ModelInfo(TypedDict):
    """A served model. `dialect` is its kind of backend, and `abilities` what that supports."""

    name: str
    served_names: list[str]
    adapter_of: str | None
    triton_model: str
    tokenizer: str
    dialect: str | None
    release: str | None
    limits: Limits
    eos_token_ids: list[int]
    tool_parser: str | None
    reasoning_parser: str | None
    abilities: list[str]
    missing_abilities: dict[str, str]
    warnings: list[str]
    replicas_ready: int


class Info(TypedDict):
    """The gateway's version and the models that it serves."""

    version: str
    models: list[ModelInfo]


def routers(context: AppContext) -> list[Router]:
    return [_info_router(context), _probe_router(context)]


def _probe_router(context: AppContext) -> Router:
    router = Router(tags=["Status"], needs_key=False)

    @router.get("/v2/health/ready", include_in_schema=False)
    @router.head("/health", include_in_schema=False)
    @router.get("/health", responses=router.error_responses("unknown_model", "backend_unavailable"))
    async def health(name: str | None = Query(None, alias="model")) -> Status:
        """Readiness: 200 if any model, or the one named, has a ready replica. Otherwise 503."""
        if name is not None or not any(
            r.is_ready for m in context.models for r in m.fleet.replicas
        ):
            context.check_ready(lambda: context.models.named(name))
        return {"status": "ok"}

    @router.get("/v2/health/live", include_in_schema=False)
    @router.head("/live", include_in_schema=False)
    @router.get("/live")
    async def live() -> Status:
        """Liveness: 200 for as long as the process runs."""
        return {"status": "ok"}

    @router.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        """Metrics in the Prometheus text format, summed over all workers."""
        ready = {
            (model.names[0], replica.address): replica.is_ready
            for model in context.models.base_models
            for replica in model.fleet.replicas
        }
        return Response(metrics.exposition(ready), media_type="text/plain; version=0.0.4")

    return router


def _info_router(context: AppContext) -> Router:
    router = Router(tags=["Status"])

    @router.get("/info")
    async def info() -> Info:
        """The gateway's version, and each model's backend, token limits and supported features."""
        context.models.named(None)  # With no model yet, this raises the reason.
        return {"version": __version__, "models": list(map(_model_info, context.models))}

    return router


def _model_info(model: Model) -> ModelInfo:
    dialects = model.fleet.dialects
    dialect = dialects[0] if dialects else None
    replicas_ready = sum(replica.is_ready for replica in model.fleet.replicas)
    warnings = [*model.warnings.values(), *(warning for d in dialects for warning in d.warnings)]
    missing = dialect.missing if dialect else {}
    if model.adapter:
        problems = (d.adapter_problems.get(model.adapter.name) for d in dialects)
        warnings += filter(None, problems)
    if not replicas_ready:
        warnings.append(str(model.fleet.unavailable()))
    return {
        "name": model.names[0],
        "served_names": model.names,
        "adapter_of": model.base_name if model.adapter else None,
        "triton_model": model.settings.model,
        "tokenizer": model.settings.tokenizer,
        "dialect": dialect.name if dialect else None,
        "release": dialect.release if dialect else None,
        "limits": {
            "max_total_tokens": model.limits.max_total_tokens,
            "max_input_tokens": model.limits.max_input_tokens,
        },
        "eos_token_ids": list(model.tokenizer.end_ids),
        "tool_parser": model.chat.tool_parser,
        "reasoning_parser": model.chat.reasoning_parser,
        "abilities": model.abilities,
        "missing_abilities": {k: why for k, why in missing.items() if k not in model.abilities},
        "warnings": warnings,
        "replicas_ready": replicas_ready,
    }
