"""One Triton server: its gRPC channel, and whether it can serve the model now."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from gateway.call_batcher import OverloadBatcher
from gateway.errors import (
    BackendUnavailable,
    GatewayError,
    PromptTooLong,
    SetupError,
)
from gateway.triton.adapter_rpc import AdapterUploads
from gateway.triton.dialects import is_engine, wrapped_models
from gateway.triton.dialects.base import Dialect, EncodedRequest
from gateway.triton.health import CircuitBreaker
from gateway.triton.own_requests import error_from_prompt
from gateway.triton.rpc import Listener, Metadata, Rpc, serialize

log = logging.getLogger(__name__)

INFER = "/inference.GRPCInferenceService/ModelStreamInfer"
PROBE_EVERY_S = 1.0
PROBE_TIMEOUT_S = 5.0
LEAST_OWN_TIMEOUT_S = 30.0  # The shortest timeout for a canary or a context-size probe.
UNREACHABLE = "Triton cannot be reached. Try again once it is up."
CANNOT_GENERATE = "Triton is up, but its engine fails every request. Try again shortly."
CANARY_PROMPT = "Say something."


class Replica:
    """A connection to one Triton server, which is probed every second until it is retired."""

    def __init__(
        self,
        address: str,
        channel: grpc.aio.Channel,
        model: str,
        dialect_for: Callable[[Any, Any], Dialect],
        token_timeout: float,
    ) -> None:
        self.address, self._channel, self._model = address, channel, model
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        # Call ModelStreamInfer with no deserializer, so that each response arrives as raw bytes.
        self._infer: Any = channel.stream_stream(INFER, serialize)
        self._responses = OverloadBatcher()
        self._dialect_for = dialect_for
        self._own_timeout = max(token_timeout, LEAST_OWN_TIMEOUT_S)
        # The dialect is None while this replica cannot serve the model.
        self.dialect: Dialect | None = None
        # Why the model cannot be served, in words that are safe for clients.
        self.public_error = ""
        # Why the model cannot be served, with addresses and the remedy, for the log.
        self.operator_hint = ""
        self.probed = asyncio.Event()
        self.config: Any = None  # The model's Triton config, as of the last successful probe.
        self.breaker = CircuitBreaker(address, self._run_canary)
        self.uploads = AdapterUploads(self.start, self._own_timeout)
        self._context_probe: asyncio.Task[int | None] | None = None
        self._rpcs: dict[asyncio.Task[None], Rpc] = {}
        self._is_retired = False
        self._watching = asyncio.create_task(self._watch())

    @property
    def in_flight(self) -> int:
        return len(self._rpcs)

    @property
    def is_ready(self) -> bool:
        """Whether Triton reports the model as ready, and the model has not been set aside."""
        return self.dialect is not None and self.breaker.state != "sick"

    def start(self, request: EncodedRequest, listener: Listener, metadata: Metadata = ()) -> Rpc:
        rpc = Rpc(self._infer, self._responses, request, listener, metadata, self.breaker)
        self._rpcs[rpc.task] = rpc
        rpc.task.add_done_callback(self._rpcs.pop)
        return rpc

    async def metadata(self) -> Any:
        """Triton's `ModelMetadata` for the model."""
        request = service_pb2.ModelMetadataRequest(name=self._model)
        try:
            return await self._stub.ModelMetadata(request, timeout=PROBE_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            raise BackendUnavailable(UNREACHABLE) from error

    async def context_size(self, at_most: int) -> int | None:
        """The backend's own context size if it is `at_most` or less, which Triton does not report.

        It is read, once for each load of the model, from the refusal of a prompt that is too long.
        """
        if self._context_probe is None:
            self._context_probe = asyncio.create_task(self._probe_context_size(at_most))
        return await asyncio.shield(self._context_probe)

    async def retire(self) -> None:
        """Stop probing, let the running RPCs finish, and close the channel."""
        self._watching.cancel()
        self._is_retired = True
        if self._rpcs:  # Closing the channel now would cancel the running RPCs.
            await asyncio.wait(self._rpcs)
        self.breaker.close()
        await self._channel.close()

    async def _watch(self) -> None:
        while True:
            await self._probe()
            self.probed.set()
            with suppress(TimeoutError):
                change = self._channel.wait_for_state_change(self._channel.get_state())
                await asyncio.wait_for(change, PROBE_EVERY_S)

    async def _probe(self) -> None:
        try:
            # Read the config at every probe, because Triton can reload a model without dropping the
            # connection.
            config = await self._ready_config(self._model) or await self._raise_not_ready()
            engine = await self._engine_among(wrapped_models(config))
            self.config = config
            await self._mark_ready(self._dialect_for(config, engine))
        except SetupError as error:
            self._mark_unready(str(error), str(error))
        except grpc.aio.AioRpcError as error:
            self._mark_unready(
                UNREACHABLE,
                f"Waiting for Triton at {self.address}: check that it is running, and that this is "
                f"its gRPC port, usually 8001 (gRPC says {error.details()!r}).",
            )
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                for rpc in list(self._rpcs.values()):
                    rpc.notify_frozen()
        except Exception as error:  # An escaping exception would end the probing for good.
            self._mark_unready(UNREACHABLE, f"Cannot probe Triton at {self.address}: {error!r}.")

    async def _ready_config(self, model: str) -> Any:
        """A model's Triton config, or None if that model is not ready."""
        try:
            ready = service_pb2.ModelReadyRequest(name=model)
            if (await self._stub.ModelReady(ready, timeout=PROBE_TIMEOUT_S)).ready:
                config = service_pb2.ModelConfigRequest(name=model)
                return (await self._stub.ModelConfig(config, timeout=PROBE_TIMEOUT_S)).config
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
        return None

    async def _model_names(self) -> list[str]:
        listing = service_pb2.RepositoryIndexRequest()
        index = await self._stub.RepositoryIndex(listing, timeout=PROBE_TIMEOUT_S)
        return sorted({model.name for model in index.models})

    async def _raise_not_ready(self) -> NoReturn:
        if self._model in (names := await self._model_names()):
            raise SetupError(f"Triton's model {self._model!r} is not ready; see Triton's log.")
        raise SetupError(
            f"Triton has no model {self._model!r}: set --model to one that it has "
            f"({', '.join(names) or 'none yet'})."
        )

    async def _mark_ready(self, dialect: Dialect) -> None:
        if dialect is self.dialect:
            return
        if self.public_error:
            log.info("Triton at %s is ready, with model %r.", self.address, self._model)
        self.dialect, self.public_error, self.operator_hint = dialect, "", ""
        self._context_probe = None
        self.breaker.reset()
        for warning in (*dialect.warnings, *dialect.adapter_problems.values()):
            log.warning("%s", warning)
        if dialect.decodes_each_token_alone and (engine := await self._engine_model()):
            log.warning(
                "Triton's model %r decodes each streamed token alone, which can lose spaces and "
                "characters: the engine model behind it is the better target (--model %s).",
                self._model,
                engine,
            )

    async def _engine_model(self) -> str | None:
        """The name of a token-id engine model on the same server, if there is one."""
        # Triton may restrict access to its model index. That only costs the log a hint.
        with suppress(grpc.aio.AioRpcError):
            if engine := await self._engine_among(await self._model_names()):
                name: str = engine.name
                return name
        return None

    async def _engine_among(self, names: list[str]) -> Any:
        """The config of the first of these models that is a ready token-id engine, or None."""
        for name in names:
            if (config := await self._ready_config(name)) and is_engine(config):
                return config
        return None

    async def _run_canary(self) -> GatewayError | None:
        if self.dialect is None or self._is_retired:
            return BackendUnavailable(UNREACHABLE)
        return await error_from_prompt(self.start, self.dialect, CANARY_PROMPT, self._own_timeout)

    async def _probe_context_size(self, at_most: int) -> int | None:
        if self.dialect:
            prompt = " a" * (at_most + 1)
            error = await error_from_prompt(self.start, self.dialect, prompt, self._own_timeout)
            if error is None:
                return None
            if isinstance(error, PromptTooLong) and error.limit:
                return error.limit
        self._context_probe = None  # The next caller tries again.
        raise BackendUnavailable(
            "The gateway could not learn the backend's context size, without which a minimum "
            "length is unsafe to send. Try again, or set --max-total-tokens on the gateway."
        )

    def _mark_unready(self, public_error: str, operator_hint: str) -> None:
        if public_error != self.public_error:
            log.warning("%s", operator_hint)
        self.dialect, self.public_error, self.operator_hint = None, public_error, operator_hint
