"""Generating with a LoRA adapter on an engine that caches adapters' weights, and may evict them."""

import asyncio
import logging
import math
from contextvars import Context
from time import monotonic

from gateway.errors import (
    AdapterNotCached,
    AdapterRefused,
    BackendTimeout,
    GatewayError,
    InternalError,
)
from gateway.request import Adapter
from gateway.triton.dialects.base import Chunk, Dialect, EncodedRequest
from gateway.triton.own_requests import Start, error_from_prompt
from gateway.triton.rpc import Listener, Metadata

log = logging.getLogger(__name__)

# An adapter can be evicted again before a request gets to use it. After this many misses, the
# request carries the weights itself.
MAX_MISSES = 3
REMEMBER_REFUSAL_S = 10  # Or each request would send weights that the engine refuses again.


class AdapterUploads:
    """Sends weights to one replica in a tiny generation, once however many requests wait."""

    def __init__(self, start: Start, timeout_s: float) -> None:
        self.start, self._timeout_s = start, timeout_s
        self._running: dict[int, asyncio.Task[GatewayError | None]] = {}
        self._succeeded_at: dict[int, float] = {}
        self._refusals: dict[int, tuple[float, str]] = {}  # When, and with what message.

    async def after_miss(self, dialect: Dialect, adapter: Adapter, sent_at: float) -> None:
        """Wait for an upload that ends after `sent_at`, and raise its error if it has one."""
        task_id = adapter.task_id
        if self._succeeded_at.get(task_id, -math.inf) > sent_at:
            return
        refused_at, message = self._refusals.get(task_id, (-math.inf, ""))
        if monotonic() - refused_at < REMEMBER_REFUSAL_S:
            raise AdapterRefused(message)
        if task_id not in self._running:
            upload = self._upload(dialect, adapter)
            self._running[task_id] = asyncio.create_task(upload, context=Context())
        if error := await asyncio.shield(self._running[task_id]):
            raise error

    async def _upload(self, dialect: Dialect, adapter: Adapter) -> GatewayError | None:
        log.info("Sending the weights of the adapter %s to Triton.", adapter.name)
        try:
            error = await error_from_prompt(self.start, dialect, "Hi", self._timeout_s, adapter)
        finally:
            del self._running[adapter.task_id]
        if error is None:
            self._succeeded_at[adapter.task_id] = monotonic()
        elif isinstance(error, AdapterRefused):
            self._refusals[adapter.task_id] = monotonic(), str(error)
        elif isinstance(error, BackendTimeout):
            return BackendTimeout(f"Triton did not load the adapter {adapter.name} in time.")
        return error


class AdapterRpc:
    """Stands in for an `Rpc`. It sends the adapter's id alone, and again after a cache miss."""

    def __init__(
        self,
        uploads: AdapterUploads,
        dialect: Dialect,
        adapter: Adapter,
        encoded: EncodedRequest,
        listener: Listener,
        metadata: Metadata,
    ) -> None:
        self._uploads, self._dialect, self._adapter = uploads, dialect, adapter
        self._listener, self._metadata = listener, metadata
        self._encoded: EncodedRequest | None = encoded  # None once it cannot be needed again.
        self._misses = 0
        self._resending: asyncio.Task[None] | None = None
        self._send(encoded)
        self.breaker, self.sending = self._rpc.breaker, self._rpc.sending

    def stop(self) -> None:
        self._rpc.stop()
        if self._resending:
            self._resending.cancel()

    def on_chunk(self, chunk: Chunk) -> None:
        self._encoded = None
        self._listener.on_chunk(chunk)

    def on_failure(self, error: GatewayError) -> None:
        if isinstance(error, AdapterNotCached) and self._encoded and self._misses < MAX_MISSES:
            self._misses += 1
            self._resending = asyncio.create_task(self._send_again(self._encoded))
        else:
            self._listener.on_failure(error)

    def on_replica_frozen(self) -> None:
        self._listener.on_replica_frozen()

    def _send(self, encoded: EncodedRequest) -> None:
        self._sent_at = monotonic()
        self._rpc = self._uploads.start(encoded, self, self._metadata)

    async def _send_again(self, encoded: EncodedRequest) -> None:
        try:
            if self._misses < MAX_MISSES:
                await self._uploads.after_miss(self._dialect, self._adapter, self._sent_at)
            else:
                await asyncio.to_thread(self._dialect.add_weights, encoded, self._adapter)
            self._send(encoded)
        except GatewayError as error:
            self._listener.on_failure(error)
        except Exception:
            log.exception("Unexpected error while sending an adapter's weights")
            self._listener.on_failure(InternalError())
