"""One Triton server: its channel, and whether it can serve the model now."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from gateway.errors import BackendUnavailable, SetupError
from gateway.triton.dialects import dialect_for
from gateway.triton.dialects.base import Dialect, Exchange
from gateway.triton.rpc import Listener, Rpc

log = logging.getLogger(__name__)

PROBE_EVERY_S = 1.0
PROBE_TIMEOUT_S = 5.0
CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # gRPC's own back-off grows to two minutes, and its resolver rests for 30 seconds.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A proxy variable is there for the model hub, not for Triton.
    ("grpc.enable_http_proxy", 0),
]
UNREACHABLE = "Triton cannot be reached. Try again once it is up."


class Replica:
    def __init__(self, address: str, model: str) -> None:
        self.address, self._model = address, model
        self.dialect: Dialect | None = None  # None while the model cannot be served.
        self._trouble = ""  # Why not, in words that a client may see.
        self._config: Any = None
        self._rpcs: set[asyncio.Task[None]] = set()

    def ready_dialect(self) -> Dialect:
        if (dialect := self.dialect) is None:
            raise BackendUnavailable(self._trouble or UNREACHABLE)
        return dialect

    def start(self, exchange: Exchange, listener: Listener) -> Rpc:
        rpc = Rpc(self._stub, exchange, listener)
        self._rpcs.add(rpc.task)
        rpc.task.add_done_callback(self._rpcs.discard)
        return rpc

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Follows Triton through its starts and restarts."""
        async with grpc.aio.insecure_channel(self.address, CHANNEL_OPTIONS) as channel:
            self._stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            await self._probe()
            watching = asyncio.create_task(self._watch(channel))
            try:
                yield
            finally:
                watching.cancel()
                if self._rpcs:  # Closing the channel would cancel them.
                    await asyncio.wait(self._rpcs)

    async def _watch(self, channel: grpc.aio.Channel) -> None:
        while True:
            with suppress(TimeoutError):
                change = channel.wait_for_state_change(channel.get_state())
                await asyncio.wait_for(change, PROBE_EVERY_S)
            await self._probe()

    async def _probe(self) -> None:
        try:
            self._adopt(await self._read_config())
        except SetupError as error:
            self._set_aside(str(error), str(error))
        except grpc.aio.AioRpcError as error:
            self._set_aside(
                UNREACHABLE,
                f"Waiting for Triton at {self.address}: check that it is running, and that this is "
                f"its gRPC port, usually 8001 (gRPC says {error.details()!r}).",
            )

    async def _read_config(self) -> Any:
        """Read at every probe, because Triton can reload a model on a connection that stays up."""
        try:
            ready = service_pb2.ModelReadyRequest(name=self._model)
            if (await self._stub.ModelReady(ready, timeout=PROBE_TIMEOUT_S)).ready:
                config = service_pb2.ModelConfigRequest(name=self._model)
                return (await self._stub.ModelConfig(config, timeout=PROBE_TIMEOUT_S)).config
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
        listing = service_pb2.RepositoryIndexRequest()
        index = await self._stub.RepositoryIndex(listing, timeout=PROBE_TIMEOUT_S)
        names = sorted({model.name for model in index.models})
        if self._model in names:
            raise SetupError(f"Triton's model {self._model!r} is not ready; see Triton's log.")
        raise SetupError(
            f"Triton has no model {self._model!r}: set --model to one that it has "
            f"({', '.join(names) or 'none yet'})."
        )

    def _adopt(self, config: Any) -> None:
        if config == self._config:
            return
        self.dialect = dialect_for(config)
        if self._trouble:
            log.info("Triton at %s is ready, with model %r.", self.address, self._model)
        self._config, self._trouble = config, ""
        if not self.dialect.streams:
            log.warning(
                "Triton's model %r is not decoupled, so each reply comes in one burst: set "
                "model_transaction_policy.decoupled in its config to stream.",
                self._model,
            )

    def _set_aside(self, trouble: str, for_operator: str) -> None:
        if trouble != self._trouble:
            log.warning("%s", for_operator)
        self.dialect, self._config, self._trouble = None, None, trouble
