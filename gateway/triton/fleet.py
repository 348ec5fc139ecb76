"""Service discovery and load balancing over the Triton servers that serve one model."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelConfig

from gateway import request_context
from gateway.config.settings import CheckSettings, Settings
from gateway.errors import BackendUnavailable, InvalidRequest
from gateway.request import Request
from gateway.tokenizer import Tokenizer
from gateway.triton import grpc_channels, routing
from gateway.triton.dialects import dialect_for, is_engine, wrapped_models
from gateway.triton.dialects.base import Dialect
from gateway.triton.engine_build import EngineBuild
from gateway.triton.replica import CANNOT_GENERATE, UNREACHABLE, Replica
from gateway.triton.tensors import Signature
from gateway.triton.tokenizer_check import WRONG_TOKENIZER, check_tokenizer

log = logging.getLogger(__name__)

RESOLVE_EVERY_S = 2.0
NOT_SERVED = "The model is not being served. The gateway's log says why."


class Fleet:
    """The replicas of one model. The set follows DNS, so servers can join and leave."""

    def __init__(
        self, settings: Settings | CheckSettings, tokenizer: Tokenizer, build: EngineBuild
    ) -> None:
        self._model, self._tls = settings.model, grpc_channels.credentials(settings)
        self._token_timeout = settings.token_timeout
        self._addresses: dict[str, set[str]] = {name: set() for name in settings.triton}
        self.unresolved: set[str] = set()
        self._retiring: set[asyncio.Task[None]] = set()
        # The replica list is replaced and never mutated, because threads read it without a lock.
        self.replicas: list[Replica] = []

        @lru_cache(8)  # Replicas with identical configs share one Dialect object.
        def shared_dialect(*serialized: bytes) -> Dialect:
            config, *related = configs = list(map(ModelConfig.FromString, serialized))
            wrapped = (each for each in related if each.name in wrapped_models(config))
            signature = Signature(config, next(filter(is_engine, wrapped), None), build)
            check_tokenizer(tokenizer, configs, signature.vocab_size)
            return dialect_for(signature, tokenizer, settings)

        self._shared_dialect = shared_dialect

    def dialect_for(self, configs: Sequence[Any]) -> Dialect:
        """The dialect for a model, given its Triton config and then those of related models."""
        return self._shared_dialect(*(c.SerializeToString(deterministic=True) for c in configs))

    @property
    def dialects(self) -> list[Dialect]:
        """The distinct dialects of the replicas that serve the model. Releases may differ."""
        return list(dict.fromkeys(r.dialect for r in self.replicas if r.dialect))

    @property
    def has_wrong_tokenizer(self) -> bool:
        """Whether a replica showed that the gateway's tokenizer is wrong, and none is serving."""
        is_proven = any(r.problem.startswith(WRONG_TOKENIZER) for r in self.replicas)
        return is_proven and not self.dialects

    def check(self, request: Request) -> None:
        """Raise unless some replica can serve a request. Replicas may run different releases."""
        if not (dialects := self.dialects):
            raise self.unavailable()
        for dialect in dialects[1:]:
            with suppress(InvalidRequest):
                return dialect.check(request)
        return dialects[0].check(request)

    def ready_replica(self) -> Replica:
        """Any ready replica. Raises `BackendUnavailable`, with the reason, if there is none."""
        if replica := next((replica for replica in self.replicas if replica.is_ready), None):
            return replica
        raise self.unavailable()

    def unavailable(self) -> BackendUnavailable:
        """The error that says why no replica is ready."""
        reasons = (CANNOT_GENERATE if r.dialect else r.problem for r in self.replicas)
        reason = next(filter(None, reasons), UNREACHABLE)
        # Only the operator is shown set-up errors, since they may name other models or file paths.
        is_shown = reason in (UNREACHABLE, CANNOT_GENERATE) or request_context.current().is_operator
        return BackendUnavailable(reason if is_shown else NOT_SERVED)

    @property
    def usable(self) -> list[Replica]:
        """The ready replicas or, if there are none, those whose circuit breakers are open."""
        ready = [replica for replica in self.replicas if replica.is_ready]
        return ready or [replica for replica in self.replicas if replica.dialect]

    def choose(self, routing_key: bytes | None, exclude: Collection[Replica]) -> Replica | None:
        """Pick a replica for a request, preferring healthy ones. None if no replica is usable.

        With no routing key, the choice is the replica that has the fewest of this worker's
        requests.
        """
        usable = [replica for replica in self.usable if replica not in exclude]
        candidates = [replica for replica in usable if replica.breaker.state == "healthy"] or usable
        if len(candidates) < 2:
            return next(iter(candidates), None)
        if routing_key:
            return routing.replica_for(routing_key, candidates)
        chosen = min(candidates, key=lambda replica: replica.in_flight)
        # Move the chosen replica to the end of the list, so that equally busy replicas take turns.
        self.replicas = [*(r for r in self.replicas if r is not chosen), chosen]
        return chosen

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Connect to the replicas, and wait until one is ready or all have been probed once."""
        await self._update_replicas()
        for replica in self.replicas:
            if not self.dialects:
                await replica.probed.wait()
        updating = asyncio.create_task(self._keep_updating())
        try:
            yield
        finally:
            updating.cancel()
            await asyncio.gather(*(replica.retire() for replica in self.replicas), *self._retiring)

    async def _keep_updating(self) -> None:
        while True:
            await asyncio.sleep(RESOLVE_EVERY_S)
            await self._update_replicas()

    async def _update_replicas(self) -> None:
        await asyncio.gather(*map(self._resolve, self._addresses))
        wanted = {address: name for name, found in self._addresses.items() for address in found}
        kept = [replica for replica in self.replicas if replica.address in wanted]
        for replica in set(self.replicas) - set(kept):
            log.info("Triton at %s is no longer listed, and gets no new requests.", replica.address)
            self._retiring.add(retiring := asyncio.create_task(replica.retire()))
            retiring.add_done_callback(self._retiring.discard)
        for address in sorted(wanted.keys() - {replica.address for replica in kept}):
            channel = grpc_channels.open_channel(wanted[address], address, self._tls)
            replica = Replica(address, channel, self._model, self.dialect_for, self._token_timeout)
            kept.append(replica)
        self.replicas = kept

    async def _resolve(self, name: str) -> None:
        """Resolve a host name. A failure keeps its old addresses, since Triton may still be up."""
        try:
            self._addresses[name] = await grpc_channels.resolve(name)
            self.unresolved.discard(name)
        except (OSError, UnicodeError):
            if name not in self.unresolved:
                log.warning("Waiting for Triton at %s: that host name has no address.", name)
            self.unresolved.add(name)
