"""One Triton server: its gRPC channel, and whether it can serve the model now."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import grpc

from gateway.call_batcher import CallBatcher
from gateway.errors import BackendUnavailable, GatewayError, SetupError
from gateway.request import EmbedRequest
from gateway.triton.circuit_breaker import CircuitBreaker
from gateway.triton.client import TritonClient
from gateway.triton.dialects.base import Dialect, EncodedRequest
from gateway.triton.facts import Facts
from gateway.triton.own_requests import Recording, learn_facts, tiny_request
from gateway.triton.rpc import GRACE_AFTER_STOP_S, Listener, Metadata, Rpc
from gateway.triton.shared_rpc import Member, SharedRpc

log = logging.getLogger(__name__)

PROBE_EVERY_S = 1.0
# The longest that serving a newly loaded model waits to learn its context size and prompt prefix.
WAIT_FOR_FACTS_S = 5.0
LEAST_OWN_TIMEOUT_S = 30.0  # The minimum timeout of a request that the gateway itself makes.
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
        dialect_for: Callable[[Sequence[Any]], Dialect],
        token_timeout: float,
    ) -> None:
        self.address, self._model = address, model
        self._channel, self._client = channel, TritonClient(channel)
        self._responses = CallBatcher()
        self._dialect_for = dialect_for
        self.own_timeout_s = max(token_timeout, LEAST_OWN_TIMEOUT_S)
        # The dialect is None while this replica cannot serve the model.
        self.dialect: Dialect | None = None
        self.facts = Facts()  # The context size and prompt prefix, learnt at the model's last load.
        self.problem = ""  # Why the model cannot be served, without Triton's address or error text.
        # Why the model cannot be served, with addresses and the remedy, for the log.
        self.operator_hint = ""
        self.probed = asyncio.Event()
        self.config: Any = None  # The model's Triton config, as of the last successful probe.
        self.breaker = CircuitBreaker(address, self._run_canary)
        # The loaded model's dialect, before the context size and prompt prefix are added to it.
        self._loaded: Dialect | None = None
        self._learning: asyncio.Task[None] | None = None
        self._requests_served = 0  # Triton's count of the model's requests, which a reload resets.
        self._rpcs: dict[asyncio.Future[None], Rpc | Member] = {}
        self._shared_rpcs: list[SharedRpc] = []  # Only the last one takes new generations.
        self._is_retired = False
        self._watching = asyncio.create_task(self._watch())

    @property
    def in_flight(self) -> int:
        return len(self._rpcs)

    @property
    def is_ready(self) -> bool:
        """Whether this replica can serve the model, and its circuit breaker is not open."""
        return self.dialect is not None and self.breaker.state != "sick"

    def start(
        self, request: EncodedRequest, listener: Listener, metadata: Metadata = ()
    ) -> Rpc | Member:
        rpc: Rpc | Member
        if request.is_shared:
            rpc = self._shared_rpc().start(request, listener, metadata)
        else:
            infer = self._client.infer
            rpc = Rpc(infer, self._responses, request, listener, metadata, self.breaker)
        self._rpcs[rpc.task] = rpc
        rpc.task.add_done_callback(self._rpcs.pop)
        return rpc

    async def metadata(self) -> Any:
        """Triton's `ModelMetadata` for the model."""
        try:
            return await self._client.metadata(self._model)
        except grpc.aio.AioRpcError as error:
            raise BackendUnavailable(UNREACHABLE) from error

    def refuse_model(self, reason: str) -> None:
        """Stop serving the model until Triton loads it again."""
        loaded = self._loaded
        self._mark_unready(reason)
        self._loaded = loaded

    async def retire(self) -> None:
        """Stop probing, let the running RPCs finish, and close the channel."""
        self._watching.cancel()
        self._stop_learning()
        self._is_retired = True
        if self._rpcs:  # Closing the channel now would cancel the running RPCs.
            await asyncio.wait(self._rpcs)
        for shared in self._shared_rpcs:
            shared.close()
            await asyncio.wait([shared.task], timeout=GRACE_AFTER_STOP_S)
        self.breaker.close()
        await self._channel.close()

    def _shared_rpc(self) -> SharedRpc:
        if not (self._shared_rpcs and self._shared_rpcs[-1].accepts_more):
            self._shared_rpcs = [shared for shared in self._shared_rpcs if not shared.task.done()]
            self._shared_rpcs.append(SharedRpc(self._client.infer, self._model, self.breaker))
        return self._shared_rpcs[-1]

    async def _watch(self) -> None:
        while True:
            await self._probe()
            self.probed.set()
            with suppress(TimeoutError):
                # Python 3.11's `wait_for` could swallow the cancellation that retires the replica.
                async with asyncio.timeout(PROBE_EVERY_S):
                    await self._channel.wait_for_state_change(self._channel.get_state())

    async def _probe(self) -> None:
        try:
            # Read the model's config at every probe, because Triton can reload a model without
            # dropping the connection.
            configs = await self._client.configs_for(self._model)
            dialect, self.config = self._dialect_for(configs), configs[0]
            awaits_reload = dialect.has_facts_to_tell or not self.dialect
            is_reloaded = awaits_reload and await self._has_count_started_anew()
            if is_reloaded or dialect is not self._loaded:
                await self._on_load(dialect)
        except SetupError as error:
            self._mark_unready(str(error))
        except grpc.aio.AioRpcError as error:
            self._mark_unready(
                UNREACHABLE,
                f"Waiting for Triton at {self.address}: check that it is running, and that this is "
                f"its gRPC port, usually 8001 (gRPC says {error.details()!r}).",
            )
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                for rpc in list(self._rpcs.values()):
                    rpc.notify_frozen()
        except Exception as error:  # An uncaught exception would end the health probes for good.
            self._mark_unready(UNREACHABLE, f"Cannot probe Triton at {self.address}: {error!r}.")

    async def _has_count_started_anew(self) -> bool:
        """Whether Triton has reloaded the model, which may show only in its statistics."""
        before = self._requests_served
        with suppress(grpc.aio.AioRpcError):  # Triton may be set to refuse this call.
            self._requests_served = await self._client.requests_served(self._model)
        return self._requests_served < before

    async def _on_load(self, dialect: Dialect) -> None:
        """Serve a newly loaded model, after a short wait to learn its context size and prefix."""
        self._stop_learning()
        self._loaded, self.facts = dialect, dialect.facts
        if dialect.has_facts_to_tell:
            self._learning = asyncio.create_task(self._learn(dialect))
            await asyncio.wait([self._learning], timeout=WAIT_FOR_FACTS_S)
        if self.problem:
            log.info("Triton at %s is ready, with model %r.", self.address, self._model)
        self.dialect, self.problem, self.operator_hint = dialect.knowing(self.facts), "", ""
        self.breaker.reset()
        for warning in (*dialect.warnings, *dialect.adapter_problems.values()):
            log.warning("%s", warning)

    async def _learn(self, dialect: Dialect) -> None:
        self.facts = await learn_facts(self.start, dialect, self.own_timeout_s)
        if self.dialect:
            self.dialect = dialect.knowing(self.facts)
        if size := self.facts.context_size:
            log.info("The context of %r at %s is %d tokens.", self._model, self.address, size)

    def _stop_learning(self) -> None:
        if self._learning:
            self._learning.cancel()

    async def _run_canary(self) -> GatewayError | None:
        if self.dialect is None or self._is_retired:
            return BackendUnavailable(UNREACHABLE)
        request = tiny_request(self.dialect, CANARY_PROMPT)
        embedding = EmbedRequest(prompt_ids=request.prompt_ids)
        canary = self.dialect.encode(request if self.dialect.generates else embedding)
        return (await Recording.of(self.start, canary, self.own_timeout_s)).error

    def _mark_unready(self, problem: str, operator_hint: str = "") -> None:
        if problem != self.problem:
            log.warning("%s", operator_hint or problem)
        self._stop_learning()
        self.dialect = self._loaded = None
        self.problem, self.operator_hint = problem, operator_hint or problem
