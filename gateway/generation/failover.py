"""Choosing a replica for one generation, and retrying or resuming on another if it fails."""

import asyncio
import secrets
from dataclasses import replace

from gateway import logs
from gateway.errors import (
    BackendTimeout,
    BackendUnavailable,
    EngineDead,
    GatewayError,
    InvalidRequest,
    Overloaded,
    ReplicaLost,
)
from gateway.lora.uploads import AdapterRpc
from gateway.model.model import Model
from gateway.observability import tracing
from gateway.observability.telemetry import RequestTelemetry
from gateway.request import Grammar, Request
from gateway.stream import Stream
from gateway.triton.dialects.base import BackendRequest, Dialect, EncodedRequest
from gateway.triton.replica import Replica
from gateway.triton.rpc import Listener, Rpc

MAX_REPLICAS_TRIED = 3
# If this many replicas die while serving one request, the request itself may be what kills them,
# so it is not sent to another.
MAX_REPLICAS_LOST = 2
# A larger request is encoded again when it is sent, so that waiting choices hold no copy of it.
KEEP_ENCODED_TOKENS = 4096


def backend_request_for(request: Request, stream: Stream) -> BackendRequest:
    # The id has a random part because Triton cancels by request id, and no caller may be able to
    # cancel another's generation. TensorRT-LLM v0.9 needs an id that starts with a letter.
    request_id = f"g{secrets.token_hex(8)}-{logs.request_id.get()}"
    return BackendRequest(
        request_id, request, stream.end_id, stream.stop_words, stream.stop_strings
    )


class Failover:
    """Sends one generation to a replica, and to further ones when that is safe.

    The constructor encodes the request, and raises if the model cannot serve it. It sends nothing.
    """

    def __init__(
        self, model: Model, request: Request, stream: Stream, replica: Replica | None
    ) -> None:
        # The replica that has the request. Before that, the one to try first: it has the KV cache.
        self.replica = replica
        self._model, self._request, self._stream = model, request, stream
        self._backend_request = backend_request_for(request, stream)
        self._encoded = self._encode_for_any_replica()
        if len(request.prompt_ids) > KEEP_ENCODED_TOKENS or request.logit_bias or request.images:
            self._encoded = {}
        self._tried: list[Replica] = []  # The replicas tried since the last token arrived.
        self._replicas_lost = 0
        self._rpc: Rpc | AdapterRpc | None = None
        self._can_resume = self.has_resumed = False
        self.tokens_per_response = 1  # As in the `EncodedRequest` that was last sent.

    def use_grammar(self, grammar: Grammar) -> None:
        """Send this rewritten grammar in place of the caller's own."""
        self._request = replace(self._request, grammar=grammar)
        self._backend_request = replace(self._backend_request, request=self._request)
        self._encoded = {}

    def send(self, listener: Listener, telemetry: RequestTelemetry) -> bool:
        """Send the request to the best untried replica. False if none can take it."""
        unable: list[Replica] = []
        while len(self._tried) < MAX_REPLICAS_TRIED:
            replica, fleet, passed = self.replica, self._model.fleet, [*self._tried, *unable]
            if replica is None or replica in passed or replica not in fleet.usable:
                replica = fleet.choose(self._request.routing_key, exclude=passed)
            if not (replica and (dialect := replica.dialect)):
                break
            try:
                encoded = self._encoded.pop(dialect, None) or dialect.encode(self._backend_request)
            except InvalidRequest:
                # Skip a replica whose model lacks a feature that this request needs.
                unable.append(replica)
                continue
            self._tried.append(replica)
            if replica is not self.replica:
                telemetry.replicas.append(replica.address)
            self.replica = replica
            self._stream.stop_words = list(encoded.stop_words)
            self.tokens_per_response = encoded.tokens_per_response
            sent = encoded, listener, tracing.headers_for(telemetry.span)
            if (adapter := self._request.adapter) and dialect.takes_adapter_weights:
                self._rpc = AdapterRpc(replica.uploads, dialect, adapter, *sent)
            else:
                self._rpc = replica.start(*sent)
            self._can_resume = dialect.can_resume and not self._request.grammar
            return True
        return False

    def retry(
        self, error: GatewayError, listener: Listener, telemetry: RequestTelemetry, *, started: bool
    ) -> bool:
        """After an error, continue on another replica if possible. Returns whether it did.

        If the output has `started`, the new replica gets the prompt and the tokens so far.
        """
        if isinstance(error, ReplicaLost):
            self._replicas_lost += 1
        # A request that saw an engine die may be what killed it, and must not reach the next one.
        is_retriable = isinstance(error, BackendUnavailable | Overloaded) and not isinstance(
            error, EngineDead
        )
        if not is_retriable or self._replicas_lost >= MAX_REPLICAS_LOST:
            return False
        if started:
            if not (self._model.settings.resume and self._can_resume):
                return False
            self._prepare_resume()
        if sent := self.send(listener, telemetry):
            (self._model.metrics.resumes if started else self._model.metrics.retries).inc()
        return sent

    def leave_frozen_replica(self, listener: Listener, telemetry: RequestTelemetry) -> bool:
        """Move a request that has no output yet to another replica. Returns whether it moved."""
        frozen_rpc = self._rpc
        if self._replicas_lost + 1 >= MAX_REPLICAS_LOST or not self.send(listener, telemetry):
            return False
        self._replicas_lost += 1
        self._model.metrics.retries.inc()
        if frozen_rpc:
            frozen_rpc.stop()
        return True

    @property
    def sending(self) -> asyncio.Future[None] | None:
        return self._rpc.sending if self._rpc else None

    @property
    def is_replica_up(self) -> bool:
        """Whether the replica that has the request still answers probes."""
        return self._tried[-1].dialect is not None

    def report_timeout(self, error: BackendTimeout) -> None:
        if self._rpc:
            self._rpc.breaker.record(error)

    def stop(self) -> None:
        """Stop the backend's generation, if it is still running."""
        if self._rpc:
            self._rpc.stop()

    def _encode_for_any_replica(self) -> dict[Dialect, EncodedRequest]:
        """Encode the request for the first release in the fleet that supports it, or raise."""
        refusals: list[str] = []
        for dialect in self._model.fleet.dialects:
            try:
                return {dialect: dialect.encode(self._backend_request)}
            except InvalidRequest as refusal:
                refusals.append(str(refusal))
        raise InvalidRequest(refusals[0]) if refusals else self._model.fleet.unavailable()

    def _prepare_resume(self) -> None:
        prompt_ids, rules = self._stream.resume()
        if len(prompt_ids) > len(self._backend_request.request.prompt_ids):
            # Tokens have come since the last try, so replicas that were full may have room now.
            del self._tried[:-1]
        rest = replace(self._request, prompt_ids=prompt_ids, prompt_text=None, rules=rules)
        self._backend_request = backend_request_for(rest, self._stream)
        self._encoded, self.has_resumed = {}, True
