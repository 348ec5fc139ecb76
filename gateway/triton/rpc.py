"""One generation's gRPC call, which is ended early without cancelling it wherever possible.

Cancelling an RPC just as its generation ends can crash Triton, and `grpc.aio` cancels an RPC
whenever a task that reads it is cancelled. So each RPC is read to its end by a task that nobody
cancels, and a generation is ended early by a `stop` request. The RPC is cancelled only if it is
still open after a grace period.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from contextvars import copy_context
from copy import copy
from typing import Any, Protocol

import grpc

from gateway.call_batcher import CallBatcher
from gateway.errors import GatewayError, InternalError
from gateway.triton import errors
from gateway.triton.chunks import Chunk
from gateway.triton.circuit_breaker import CircuitBreaker
from gateway.triton.dialects.base import EncodedRequest
from gateway.triton.responses import MalformedResponse, Response

log = logging.getLogger(__name__)

# How long an abandoned RPC has to end by itself before it is cancelled: after a `stop` request, and
# for a model that has no `stop` input.
GRACE_AFTER_STOP_S = 5.0
GRACE_WITHOUT_STOP_S = 0.1

Metadata = Sequence[tuple[str, str]]


def serialize(holder: list[Any]) -> bytes:
    """Serialize a request, popping it from its list so that gRPC does not keep it in memory."""
    data: bytes = holder.pop().SerializeToString()
    return data


class Listener(Protocol):
    """Receives an RPC's output. No call follows a final chunk, a failure, or `Rpc.stop`."""

    def on_chunk(self, chunk: Chunk) -> None: ...
    def on_failure(self, error: GatewayError) -> None: ...
    def on_replica_frozen(self) -> None:
        """The replica has stopped answering probes. The RPC is still open, and may yet go on."""


class Rpc:
    """One `ModelStreamInfer` call, which carries a single generation."""

    def __init__(
        self,
        infer: Any,
        batcher: CallBatcher,
        encoded: EncodedRequest,
        listener: Listener,
        metadata: Metadata,
        breaker: CircuitBreaker,
    ) -> None:
        self.unwanted_responses, self.was_cancelled = 0, False
        # Keep the gRPC request's id and not the request, which holds a copy of the prompt.
        self._id, self._stop_request = encoded.request.id, encoded.stop_request
        self._read, self._batcher, self._has_logits = encoded.read, batcher, encoded.has_logits
        self._listener: Listener | None = listener
        self._breaker = breaker
        # Completes when gRPC has taken the request, or the generation has ended.
        self.sending: asyncio.Future[None] = asyncio.Future()
        self._last_request: asyncio.Future[Any] = asyncio.Future()
        # The responses not yet passed to the listener, each as raw bytes or already parsed.
        self._waiting: list[bytes | asyncio.Future[Chunk | str]] = []
        self._response: Response | None = None
        self._cancel_timer: asyncio.TimerHandle | None = None
        self._call = infer(self._requests([encoded.request]), metadata=metadata)
        self.task = asyncio.create_task(self._read_to_end())

    def stop(self) -> None:
        """End the generation if it is still running. The RPC winds down in the background."""
        if self._stop_request is None:
            self._detach(grace_s=GRACE_WITHOUT_STOP_S)
        elif self._listener:
            stop_request = copy(self._stop_request)
            stop_request.id = self._id
            self._detach(stop_request, GRACE_AFTER_STOP_S)

    def notify_frozen(self) -> None:
        if self._listener:
            self._listener.on_replica_frozen()

    def _detach(self, last_request: Any = None, grace_s: float = GRACE_AFTER_STOP_S) -> None:
        """Stop calling the listener, close the request stream, and start the timer for a cancel."""
        if self._listener is None:
            return
        self._listener = None
        self._mark_sent()
        if not self._last_request.done():  # gRPC cancels `_last_request` if the RPC breaks.
            self._last_request.set_result(last_request)
        self._cancel_timer = asyncio.get_running_loop().call_later(grace_s, self._call.cancel)

    def _mark_sent(self) -> None:
        if not self.sending.done():
            self.sending.set_result(None)

    async def _requests(self, first: list[Any]) -> AsyncIterator[list[Any]]:
        """The request stream. Its end tells Triton to close the RPC after the last response."""
        yield first
        self._mark_sent()
        if (request := await self._last_request) is not None:
            yield [request]

    async def _read_to_end(self) -> None:
        details: str | None = "the RPC ended with no final response"
        # Run callbacks in this request's context, so that their log lines carry its request id.
        run_in_context = copy_context().run
        try:
            async for message in self._call:
                if self._has_logits and self._listener:
                    self._waiting.append(await self._parse_on_thread(message))
                    self._receive()
                    continue
                self._waiting.append(message)
                if len(self._waiting) == 1:
                    self._batcher.add(run_in_context, self._receive)
        except grpc.aio.AioRpcError as error:
            details = error.details()
        # gRPC raises CancelledError in the reader when the RPC is cancelled.
        except asyncio.CancelledError:
            details, self.was_cancelled = "the RPC was cancelled", True
        # Handle this RPC's queued responses before reporting how the RPC ended.
        self._receive()
        if self._listener:
            self._fail(self._listener, errors.lost(details))
        if self._cancel_timer:
            self._cancel_timer.cancel()

    async def _parse_on_thread(self, message: bytes) -> asyncio.Future[Chunk | str]:
        parsing = asyncio.get_running_loop().run_in_executor(None, self._parse, message)
        with suppress(Exception):  # A parse error stays in the future, for `_receive` to handle.
            await parsing
        self._response = None  # Drop the parsed response, because its logits are large.
        return parsing

    def _parse(self, message: bytes) -> Chunk | str:
        """Parse a serialized response into its chunk of output, or into Triton's error message."""
        response = self._response
        if not (response and response.refill(message)):
            response = self._response = Response(message)
        return response.error or self._read(response)

    def _receive(self) -> None:
        """Pass each waiting response to the listener."""
        waiting, self._waiting = self._waiting, []
        for message in waiting:
            if (listener := self._listener) is None:
                self.unwanted_responses += 1
                continue
            try:
                chunk = self._parse(message) if isinstance(message, bytes) else message.result()
                if isinstance(chunk, str):
                    self._fail(listener, errors.reported(chunk))
                    continue
                self._breaker.has_seen_output = True
                if chunk.final:
                    self._breaker.record(None)
                    self._detach()
                listener.on_chunk(chunk)
            except MalformedResponse as error:
                self.stop()
                self._fail(listener, errors.malformed(error))
            except Exception:
                # Catch bugs here, or one would cancel the RPC and leave the client waiting.
                log.exception("Unexpected error while handling a response")
                self.stop()
                listener.on_failure(InternalError())

    def _fail(self, listener: Listener, error: GatewayError) -> None:
        self._detach()
        self._breaker.record(error)
        listener.on_failure(error)
