"""What probes and people ask about the gateway."""

from typing import Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from typing_extensions import TypedDict

from gateway import __version__
from gateway.api.http import openapi
from gateway.api.http.context import AppContext
from gateway.errors import UnknownModel
from gateway.model.model import Model
from gateway.observability import metrics


class Status(TypedDict):
    status: Literal["ok"]


class Limits(TypedDict):
    max_total_tokens: int | None
    max_input_tokens: int | None


class ModelInfo(TypedDict):
    name: str
    served_names: list[str]
    triton_model: str
    dialect: str | None
    release: str | None
    limits: Limits
    eos_token_ids: list[int]
    abilities: list[str]
    replicas_ready: int


class Info(TypedDict):
    version: str
    models: list[ModelInfo]


def probes(context: AppContext) -> APIRouter:
    """These need no key."""
    router = APIRouter(tags=["Status"])

    @router.get("/v2/health/ready", include_in_schema=False)
    @router.head("/health", include_in_schema=False)
    @router.get("/health", responses=openapi.errors("unknown_model", "backend_unavailable"))
    async def health(name: str | None = Query(None, alias="model")) -> Status:
        """200 while any model, or the one named, has a ready replica; else 503, with the reason."""
        if name is not None or not any(model.fleet.dialect for model in context.models):
            try:
                context.models.named(name).fleet.ready_dialect()
            except UnknownModel:  # The usual message lists the models, and this route has no key.
                raise UnknownModel("There is no such model. GET /info lists them.") from None
        return {"status": "ok"}

    @router.get("/v2/health/live", include_in_schema=False)
    @router.head("/live", include_in_schema=False)
    @router.get("/live")
    async def live() -> Status:
        """200 while the process runs."""
        return {"status": "ok"}

    @router.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        """For Prometheus."""
        ready = {
            (model.names[0], replica.address): replica.dialect is not None
            for model in context.models
            for replica in model.fleet.replicas
        }
        return Response(metrics.exposition(ready), media_type="text/plain; version=0.0.4")

    return router


def routes(context: AppContext) -> APIRouter:
    router = APIRouter(tags=["Status"])

    @router.get("/info")
    async def info() -> Info:
        """The version, and each model's dialect, limits and abilities."""
        return {"version": __version__, "models": list(map(_described, context.models))}

    return router


def _described(model: Model) -> ModelInfo:
    dialect = model.fleet.dialect
    return {
        "name": model.names[0],
        "served_names": model.names,
        "triton_model": model.settings.model,
        "dialect": dialect.name if dialect else None,
        "release": dialect.release if dialect else None,
        "limits": {
            "max_total_tokens": model.limits.max_total_tokens,
            "max_input_tokens": model.limits.max_input_tokens,
        },
        "eos_token_ids": list(model.tokenizer.end_ids),
        "abilities": model.abilities,
        "replicas_ready": sum(replica.dialect is not None for replica in model.fleet.replicas),
    }
