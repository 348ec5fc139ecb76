"""Choosing a replica for a backend request, and retrying or resuming on another if it fails."""

import asyncio
from contextlib import suppress
from dataclasses import replace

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
from gateway.observability.telemetry import GenerationTelemetry
from gateway.request import GenerateRequest, Request
from gateway.stream import Stream
from gateway.triton.dialects.base import BackendStops, Dialect, EncodedRequest
from gateway.triton.replica import Replica
from gateway.triton.rpc import Listener, Rpc
from gateway.triton.shared_rpc import Member

MAX_REPLICAS_TRIED = 3
# If this many replicas die while serving one request, the request itself may be what kills them,
# so it is not sent to another.
MAX_REPLICAS_LOST = 2
LONGEST_WORDS_ON_LOOP = 256  # The total length of stops and bad words that is quick to encode.
CANNOT_RESUME = (
    "The connection to Triton was lost, and no other replica could continue the generation. Try "
    "again."
)


class Failover:
    """Sends a backend request to a replica, and retries or resumes on others when that is safe."""

    def __init__(
        self,
        model: Model,
        request: Request,
        stream: Stream | None,
        replica: Replica | None,
        telemetry: GenerationTelemetry,
    ) -> None:
        self.replica = replica  # The replica that has the request, or the one to try first.
        # How many tokens the backend may generate before it sends a response.
        self.tokens_per_response = 1
        self._model, self._stream, self._telemetry = model, stream, telemetry
        self._request, self._stops, self.has_resumed = request, BackendStops.of(stream), False
        self._tried: list[Replica] = []  # The replicas tried since the last token arrived.
        self._replicas_lost = 0
        self._rpc: Rpc | Member | AdapterRpc | None = None
        self._dialect: Dialect | None = None
        self._encoded_ahead: dict[Dialect, EncodedRequest] = {}

    async def encode_ahead(self) -> None:
        """Encode the request on a thread, if it has so many words to tokenize that this is slow."""
        if isinstance(request := self._request, GenerateRequest):
            words = *request.bad_words, *request.rules.stop, *request.rules.stop_token_sequences
            if sum(map(len, words)) > LONGEST_WORDS_ON_LOOP and self._model.fleet.dialects:
                dialect = self._model.fleet.dialects[0]
                # Ignore an invalid request here: `send` encodes it again and handles the error.
                with suppress(InvalidRequest):
                    encoded = await asyncio.to_thread(dialect.encode, request, self._stops)
                    self._encoded_ahead[dialect] = encoded

    def send(self, listener: Listener) -> GatewayError | None:
        """Send the request to the best untried replica. Returns the error if none can take it."""
        fleet, refusals = self._model.fleet, dict[Replica, str]()
        while len(self._tried) < MAX_REPLICAS_TRIED:
            replica, passed_over = self.replica, [*self._tried, *refusals]
            if replica is None or replica in passed_over or replica not in fleet.usable:
                replica = fleet.choose(self._request.routing_key, exclude=passed_over)
            if not (replica and (dialect := replica.dialect)):
                break
            try:
                encoded = self._encoded_ahead.pop(dialect, None)
                encoded = encoded or dialect.encode(self._request, self._stops)
            except InvalidRequest as refusal:
                # Try another replica, whose release may accept the request.
                refusals[replica] = str(refusal)
                continue
            self._start(replica, dialect, encoded, listener)
            return None
        if refusals and len(refusals) == len(fleet.replicas):
            return InvalidRequest(next(iter(refusals.values())))
        return BackendUnavailable("No Triton replica is ready. Try again.")

    def retry(
        self, listener: Listener, error: GatewayError, *, has_output: bool
    ) -> GatewayError | None:
        """After an error, continue on another replica. Returns the error to end with otherwise.

        If there is output already, the new replica resumes: it gets the prompt and the output.
        """
        self._replicas_lost += isinstance(error, ReplicaLost)
        if isinstance(error, InvalidRequest) and self.has_resumed:
            # The prompt plus the output so far was refused, which is not the caller's mistake.
            return BackendUnavailable(CANNOT_RESUME)
        # Never retry after `EngineDead`: the request may have killed the engine, and could kill the
        # next replica's too.
        if isinstance(error, EngineDead) or not isinstance(error, BackendUnavailable | Overloaded):
            return error
        if self._replicas_lost >= MAX_REPLICAS_LOST or (has_output and not self._prepare_resume()):
            return error
        if self.send(listener):
            return error
        (self._model.metrics.resumes if has_output else self._model.metrics.retries).inc()
        return None

    def leave_frozen_replica(self, listener: Listener) -> bool:
        """Move a request that has no output yet to another replica. Returns whether it moved."""
        frozen_rpc = self._rpc
        if self._replicas_lost + 1 >= MAX_REPLICAS_LOST or self.send(listener):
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
        self._tried[-1].breaker.record(error)

    def stop(self) -> None:
        """Stop the backend's generation, if it is still running."""
        rpc, self._rpc = self._rpc, None
        if rpc:
            rpc.stop()

    def _start(
        self, replica: Replica, dialect: Dialect, encoded: EncodedRequest, listener: Listener
    ) -> None:
        self._tried.append(replica)
        if replica is not self.replica:
            self._telemetry.on_replica(replica.address)
        self.replica, self._dialect = replica, dialect
        self.tokens_per_response = encoded.tokens_per_response
        if self._stream:
            self._stream.stop_words = list(encoded.stop_words)
        sent = encoded, listener, tracing.headers_for(self._telemetry.span)
        if (adapter := self._request.adapter) and dialect.takes_adapter_weights:
            self._rpc = AdapterRpc(replica, dialect, adapter, *sent)
        else:
            self._rpc = replica.start(*sent)

    def _prepare_resume(self) -> bool:
        """Append the output so far to the request's prompt. Returns False if it cannot resume."""
        request, dialect = self._request, self._dialect
        if not (self._model.settings.resume and dialect and self._stream):
            return False
        if not (isinstance(request, GenerateRequest) and dialect.can_resume(request)):
            return False
        prompt_ids, rules = self._stream.resume()
        if len(prompt_ids) > len(request.prompt_ids):
            # The output has grown since the last try, so allow earlier replicas again: those that
            # were full may have room now.
            del self._tried[:-1]
        self._request = replace(request, prompt_ids=prompt_ids, prompt_text=None, rules=rules)
        self._stops, self.has_resumed = BackendStops.of(self._stream), True
        self._encoded_ahead.clear()
        return True
