"""One generation's RPC, and the only place that cancels one.

Cancelling an RPC just as its generation ends can crash Triton, and `grpc.aio` cancels an RPC
whenever a task that reads it is cancelled. So a task of its own reads each RPC to its end, nobody
cancels that task, and a generation is ended early by a `stop` request.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextvars import copy_context
from copy import copy
from typing import Any, Protocol

import grpc

from gateway.call_batcher import CallBatcher
from gateway.errors import GatewayError
from gateway.triton import errors
from gateway.triton.dialects.base import Chunk, EncodedRequest
from gateway.triton.responses import MalformedResponse, Response

log = logging.getLogger(__name__)

# How long an RPC that nobody wants has to end by itself, before the last resort.
GRACE_AFTER_STOP_S = 5.0
GRACE_WITHOUT_STOP_S = 0.1

Metadata = Sequence[tuple[str, str]]


class Listener(Protocol):
    """Hears nothing after a final chunk, a failure, or `Rpc.stop`."""

    def on_chunk(self, chunk: Chunk) -> None: ...
    def on_failure(self, error: GatewayError) -> None: ...


class Rpc:
    def __init__(
        self,
        infer: Any,
        rounds: CallBatcher,
        exchange: EncodedRequest,
        listener: Listener,
        metadata: Metadata,
    ) -> None:
        self.unwanted_responses, self.was_cancelled = 0, False
        self._exchange, self._rounds = exchange, rounds
        self._listener: Listener | None = listener
        self._last_request: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._response: Response | None = None
        self._last_resort: asyncio.TimerHandle | None = None
        self._call = infer(self._requests(), metadata=metadata)
        self.task = asyncio.create_task(self._read_to_end())

    def stop(self) -> None:
        """End the generation if it is still running. The RPC winds down in the background."""
        if self._exchange.stop_request is None:
            self._leave(grace_s=GRACE_WITHOUT_STOP_S)
        elif self._listener:
            stop_request = copy(self._exchange.stop_request)
            stop_request.id = self._exchange.request.id
            self._leave(stop_request, GRACE_AFTER_STOP_S)

    def _leave(self, last_request: Any = None, grace_s: float = GRACE_AFTER_STOP_S) -> None:
        if self._listener is None:
            return
        self._listener = None
        if not self._last_request.done():  # gRPC cancels the wait for it when the call breaks.
            self._last_request.set_result(last_request)
        self._last_resort = asyncio.get_running_loop().call_later(grace_s, self._call.cancel)

    async def _requests(self) -> AsyncIterator[Any]:
        """Its end half-closes the RPC, which Triton then ends after the last response."""
        yield self._exchange.request
        if (request := await self._last_request) is not None:
            yield request

    async def _read_to_end(self) -> None:
        details: str | None = "the RPC ended with no final response"
        as_this_request = copy_context().run  # For its id in the log.
        try:
            async for message in self._call:
                self._rounds.add(as_this_request, self._receive, message)
        except grpc.aio.AioRpcError as error:
            details = error.details()
        except asyncio.CancelledError:  # How gRPC says that the call itself was cancelled.
            details, self.was_cancelled = "the RPC was cancelled", True
        self._rounds.run()  # Its last responses may still be waiting.
        if self._listener:
            self._fail(self._listener, errors.lost(details))
        if self._last_resort:
            self._last_resort.cancel()

    def _receive(self, message: bytes) -> None:
        if (listener := self._listener) is None:
            self.unwanted_responses += 1
            return
        try:
            response = self._response
            if not (response and response.refill(message)):
                response = self._response = Response(message)
            if response.error:
                self._fail(listener, errors.reported(response.error))
                return
            chunk = self._exchange.read(response)
            if chunk.final:
                self._leave()
            listener.on_chunk(chunk)
        except MalformedResponse as fault:
            self.stop()
            listener.on_failure(errors.malformed(fault))
        except Exception:  # A fault of ours must neither cancel the RPC nor hang the client.
            log.exception("Failed on a response")
            self.stop()
            listener.on_failure(GatewayError("The gateway failed. Its log has the cause."))

    def _fail(self, listener: Listener, error: GatewayError) -> None:
        self._leave()
        listener.on_failure(error)
