"""The gRPC client of one Triton server: what it says about its models, and the inference call."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import grpc
import orjson
from tritonclient.grpc import service_pb2, service_pb2_grpc

from gateway.config.settings import DEFAULT_TRITON_MODEL, BackendSettings
from gateway.errors import SetupError
from gateway.triton import grpc_channels, token_protocol
from gateway.triton.dialects import is_engine, related_models
from gateway.triton.rpc import serialize

T = TypeVar("T")

INFER = "/inference.GRPCInferenceService/ModelStreamInfer"
TIMEOUT_S = 5.0
LIVENESS_TIMEOUT_S = 2.0
DESCRIBE_TIMEOUT_S = 60.0


class Undecided(SetupError):
    """Triton cannot yet say which model to serve, as when it is still loading its models."""


class TritonDown(Undecided):
    """No Triton server answers."""


class TritonClient:
    """The gateway's gRPC calls to one Triton server. A failed call raises `AioRpcError`."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        # ModelStreamInfer has no deserializer here, so that each response arrives as raw bytes.
        self.infer: Any = channel.stream_stream(INFER, serialize)
        # The description of each model, and Triton's count of its requests when last probed.
        self._described: dict[str, tuple[str, int]] = {}

    async def model_names(self) -> list[str]:
        """The names of all of Triton's models, ready or not. Triton may be set to refuse this."""
        index = await self._call("RepositoryIndex")
        return sorted({model.name for model in index.models})

    async def metadata(self, model: str) -> Any:
        return await self._call("ModelMetadata", name=model)

    async def requests_served(self, model: str) -> int:
        """How many requests a model has answered since Triton last loaded it."""
        statistics = await self._call("ModelStatistics", name=model)
        return sum(version.inference_stats.success.count for version in statistics.model_stats)

    async def ready_config(self, model: str) -> Any:
        """A model's config, or None if that model is not ready."""
        try:
            if (await self._call("ModelReady", name=model)).ready:
                return (await self._call("ModelConfig", name=model)).config
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
        return None

    async def configs_for(self, model: str) -> list[Any]:
        """The Triton configs of a model and its related models. Raises if it is not ready.

        If the model describes itself, its description is added to its config's parameters.
        """
        # A description is kept only from one probe to the next, and only if both succeed.
        known = self._described.pop(model, None)
        if config := await self.ready_config(model):
            if token_protocol.is_spoken_by(config):
                described = await self._current_description(model, known)
                config.parameters[token_protocol.DESCRIPTION_PARAMETER].string_value = described
            return [config, *await self._related_configs(config)]
        try:
            names = await self.model_names()
        except grpc.aio.AioRpcError:
            if not await self.is_live():
                raise
            names = []
        if model in names:
            raise Undecided(f"Triton's model {model!r} is not ready; see Triton's log.")
        advice = f"set --model to one that it has ({', '.join(names) or 'none yet'})"
        raise Undecided(f"Triton has no model {model!r}: {advice}.")

    async def describe(self, model: str, *, with_files: bool = False) -> dict[str, Any]:
        """What a model that speaks the token protocol says of itself."""
        request = token_protocol.message(model, {"operation": "describe", "with_files": with_files})
        call = self.infer(iter([[request]]), timeout=DESCRIBE_TIMEOUT_S)
        reports = [report async for each in call for report in token_protocol.reports_in(each)]
        if not (reports and "description" in reports[0]):
            said = [report.get("error") or report.get("triton_error") for report in reports]
            raise Undecided(f"Triton's model {model!r} did not describe itself. It said: {said}")
        description: dict[str, Any] = reports[0]["description"]
        return description

    async def _current_description(self, model: str, known: tuple[str, int] | None) -> str:
        """A model's description as JSON. It is asked for again only if the model was reloaded."""
        served = None
        with suppress(grpc.aio.AioRpcError):  # Triton may be set to refuse its statistics.
            served = await self.requests_served(model)
        if known and (served is None or served >= known[1]):
            text = known[0]
        else:
            text = orjson.dumps(await self.describe(model)).decode()
        self._described[model] = text, max(served or 0, 1)  # The description itself counts.
        return text

    async def _related_configs(self, config: Any) -> list[Any]:
        related = [found for n in related_models(config) if (found := await self.ready_config(n))]
        # NVIDIA's preprocessing model is taken to belong to an engine model only if that engine has
        # the default name, or is the only one on this Triton.
        if related and is_engine(config) and config.name != DEFAULT_TRITON_MODEL:
            try:
                others = [name for name in await self.model_names() if name != config.name]
            except grpc.aio.AioRpcError:
                return []
            for name in others:
                if (other := await self.ready_config(name)) and is_engine(other):
                    return []
        return related

    async def is_live(self) -> bool:
        with suppress(grpc.aio.AioRpcError):
            await self._stub.ServerLive(service_pb2.ServerLiveRequest(), timeout=LIVENESS_TIMEOUT_S)
            return True
        return False

    async def _call(self, method: str, **fields: Any) -> Any:
        request = getattr(service_pb2, f"{method}Request")(**fields)
        return await getattr(self._stub, method)(request, timeout=TIMEOUT_S)


@asynccontextmanager
async def first_live_triton(settings: BackendSettings) -> AsyncIterator[TritonClient]:
    """A client of the first --triton server that answers. A failed call raises `TritonDown`."""
    tls = grpc_channels.credentials(settings)
    with suppress(grpc.aio.AioRpcError):
        for name in settings.triton:
            async with grpc_channels.open_channel(name, name, tls) as channel:
                if await (client := TritonClient(channel)).is_live():
                    yield client
                    return
    raise TritonDown(
        f"Triton at {', '.join(settings.triton)} does not answer: check that it is running, and "
        "that this is its gRPC port, usually 8001."
    )


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run calls to Triton from code that cannot await, before the gateway has begun to serve.

    The coroutine gets a thread of its own, because uvicorn builds the app inside a running loop.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
