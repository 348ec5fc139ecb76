"""Generating with a LoRA adapter on an engine that caches adapters' weights, and may evict them."""

import asyncio
import logging
import math
from contextvars import Context
from copy import copy
from dataclasses import replace
from pathlib import Path
from time import monotonic
from weakref import WeakKeyDictionary

from gateway.errors import (
    AdapterNotCached,
    AdapterRefused,
    BackendTimeout,
    BackendUnavailable,
    GatewayError,
    InternalError,
    SetupError,
)
from gateway.lora.weights import read_weights
from gateway.request import Adapter
from gateway.triton.chunks import Chunk
from gateway.triton.dialects.base import Dialect, EncodedRequest
from gateway.triton.own_requests import Recording, tiny_request
from gateway.triton.replica import Replica
from gateway.triton.rpc import Listener, Metadata
from gateway.triton.tensors import NUMPY_TYPES

log = logging.getLogger(__name__)

# An adapter can be evicted again before a request gets to use it. After this many cache misses, the
# request carries the weights itself.
MAX_MISSES = 3
# After an engine refuses an adapter, requests for that adapter fail at once for this long, without
# another upload of its weights.
REMEMBER_REFUSAL_S = 10


class AdapterUploads:
    """Uploads LoRA weights to one replica in a tiny generation, which waiting requests share."""

    def __init__(self) -> None:
        self._running: dict[int, asyncio.Task[GatewayError | None]] = {}
        self.one_at_a_time = asyncio.Lock()  # An upload takes a few times its adapter's size.
        self._succeeded_at: dict[int, float] = {}
        # The time and message of the engine's last refusal of each adapter, by LoRA task id.
        self._refusals: dict[int, tuple[float, str]] = {}

    async def after_miss(
        self, replica: Replica, dialect: Dialect, adapter: Adapter, sent_at: float
    ) -> None:
        """After a cache miss, wait for an upload that ends after `sent_at`, and raise any error."""
        task_id = adapter.task_id
        if self._succeeded_at.get(task_id, -math.inf) > sent_at:
            return
        refused_at, message = self._refusals.get(task_id, (-math.inf, ""))
        if monotonic() - refused_at < REMEMBER_REFUSAL_S:
            raise AdapterRefused(message)
        if task_id not in self._running:
            upload = self._upload(replica, dialect, adapter)
            self._running[task_id] = asyncio.create_task(upload, context=Context())
        if error := await asyncio.shield(self._running[task_id]):
            raise error

    async def _upload(
        self, replica: Replica, dialect: Dialect, adapter: Adapter
    ) -> GatewayError | None:
        log.info("Sending the weights of the adapter %s to Triton.", adapter.name)
        try:
            encoded = dialect.encode(replace(tiny_request(dialect, "Hi"), adapter=adapter))
            async with self.one_at_a_time:
                encoded = await asyncio.to_thread(_with_weights, encoded, dialect, adapter)
                error = (await Recording.of(replica.start, encoded, replica.own_timeout_s)).error
        finally:
            del self._running[adapter.task_id]
        if error is None:
            self._succeeded_at[adapter.task_id] = monotonic()
        elif isinstance(error, AdapterRefused):
            self._refusals[adapter.task_id] = monotonic(), str(error)
        elif isinstance(error, BackendTimeout):
            return BackendTimeout(f"Triton did not load the adapter {adapter.name} in time.")
        return error


UPLOADS: WeakKeyDictionary[Replica, AdapterUploads] = WeakKeyDictionary()


class AdapterRpc:
    """A generation with a LoRA adapter, with the interface of an `Rpc`.

    It sends only the adapter's id. On a cache miss, it uploads the weights and sends again.
    """

    def __init__(
        self,
        replica: Replica,
        dialect: Dialect,
        adapter: Adapter,
        encoded: EncodedRequest,
        listener: Listener,
        metadata: Metadata,
    ) -> None:
        self._replica, self._dialect, self._adapter = replica, dialect, adapter
        self._listener, self._metadata = listener, metadata
        # Keep the encoded request until its first output, to resend it after a LoRA cache miss.
        self._encoded: EncodedRequest | None = encoded
        self._misses = 0
        self._resending: asyncio.Task[None] | None = None
        self._send(encoded)
        self.sending = self._rpc.sending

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
        self._rpc = self._replica.start(encoded, self, self._metadata)

    async def _send_again(self, encoded: EncodedRequest) -> None:
        uploads = UPLOADS.setdefault(self._replica, AdapterUploads())
        dialect, adapter = self._dialect, self._adapter
        try:
            if self._misses < MAX_MISSES:
                await uploads.after_miss(self._replica, dialect, adapter, self._sent_at)
                self._send(encoded)
                return
            async with uploads.one_at_a_time:
                self._send(await asyncio.to_thread(_with_weights, encoded, dialect, adapter))
                await asyncio.wait([self._rpc.sending])
        except GatewayError as error:
            self._listener.on_failure(error)
        except Exception:
            log.exception("Unexpected error while sending an adapter's weights")
            self._listener.on_failure(InternalError())


def _with_weights(encoded: EncodedRequest, dialect: Dialect, adapter: Adapter) -> EncodedRequest:
    """A request with an adapter's weights added. This is slow, so call it on a thread."""
    try:
        weights = read_weights(Path(adapter.folder or ""))
    except SetupError:
        weights = None
    if not weights or weights.task_id() != adapter.task_id:
        raise BackendUnavailable(
            f"The files of the adapter {adapter.name} have changed since the gateway loaded them. "
            "It must be reloaded or restarted."
        )
    signature, message = dialect.signature, copy(encoded.request)
    signature.add_input(message, "lora_config", weights.config_tensor())
    rows = weights.padded_rows(NUMPY_TYPES[signature.inputs["lora_weights"]])
    request = signature.with_large_input(message, "lora_weights", weights.shape, rows)
    return replace(encoded, request=request)
