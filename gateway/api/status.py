"""What probes and people ask about the gateway."""

from typing import Literal

from fastapi import APIRouter, Query
from typing_extensions import TypedDict

from gateway import __version__
from gateway.api import openapi
from gateway.api.door import Door
from gateway.generation.model import Model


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
    limits: Limits
    eos_token_ids: list[int]
    abilities: list[str]
    replicas_ready: int


class Info(TypedDict):
    version: str
    models: list[ModelInfo]


def routes(door: Door) -> APIRouter:
    router = APIRouter(tags=["Status"])

    @router.head("/health", include_in_schema=False)
    @router.get("/health", responses=openapi.errors("unknown_model", "backend_unavailable"))
    async def health(name: str | None = Query(None, alias="model")) -> Status:
        """200 while Triton is ready to generate; else 503, with the reason."""
        door.models.named(name).replica.ready_dialect()
        return {"status": "ok"}

    @router.head("/live", include_in_schema=False)
    @router.get("/live")
    async def live() -> Status:
        """200 while the process runs."""
        return {"status": "ok"}

    @router.get("/info")
    async def info() -> Info:
        """The version, and each model's dialect, limits and abilities."""
        return {"version": __version__, "models": list(map(_described, door.models))}

    return router


def _described(model: Model) -> ModelInfo:
    dialect = model.replica.dialect
    return {
        "name": model.names[0],
        "served_names": model.names,
        "triton_model": model.settings.model,
        "dialect": dialect.name if dialect else None,
        "limits": {
            "max_total_tokens": model.limits.max_total_tokens,
            "max_input_tokens": model.limits.max_input_tokens,
        },
        "eos_token_ids": list(model.tokenizer.end_ids),
        "abilities": dialect.abilities if dialect else [],
        "replicas_ready": int(dialect is not None),
    }
