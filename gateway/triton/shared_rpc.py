"""One gRPC call that carries many generations, for a model that speaks the token protocol.

Each generation is a Triton request of its own on the call, but the model answers them all together,
with one response for each step of its engine. A generation is ended early by an `abort` request, so
the call is never cancelled. It is closed when it has been idle for a moment, because Triton waits
for open calls before it exits.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextvars import Context, copy_context
from time import monotonic
from typing import Any

import grpc

from gateway.errors import GatewayError, InternalError
from gateway.triton import errors, token_protocol
from gateway.triton.circuit_breaker import CircuitBreaker
from gateway.triton.dialects.base import EncodedRequest
from gateway.triton.rpc import GRACE_AFTER_STOP_S, Listener, Metadata
from gateway.triton.token_protocol import Report

log = logging.getLogger(__name__)

CLOSE_AFTER_IDLE_S = 1.0
# How long a call takes new generations, before another replaces it. A proxy between the gateway and
# Triton may limit how long one call can last.
ACCEPT_FOR_S = 60.0


class SharedRpc:
    """One `ModelStreamInfer` call, which passes each update to the generation that it is for."""

    def __init__(self, infer: Any, model: str, breaker: CircuitBreaker) -> None:
        self._model, self.breaker = model, breaker
        self._channel, self._accepts_until = secrets.token_hex(8), monotonic() + ACCEPT_FOR_S
        self._members: dict[str, Member] = {}  # By request id, until each one's last update.
        self._wanted: set[Member] = set()  # The members that still have a listener.
        self._to_abort: list[str] = []
        self._unsent: dict[str, Any] = {}  # The requests that gRPC has yet to take, by id.
        self._outgoing: asyncio.Queue[str | None] = asyncio.Queue()  # Their ids. None is the end.
        self._idle_timer: asyncio.TimerHandle | None = None
        # The call belongs to no one HTTP request, so it gets an empty context.
        self.task = asyncio.create_task(self._read_to_end(infer), context=Context())

    @property
    def accepts_more(self) -> bool:
        return monotonic() < self._accepts_until

    def start(self, encoded: EncodedRequest, listener: Listener, metadata: Metadata) -> "Member":
        """Send a request. Its trace headers go in its parameters, since the call is shared."""
        for name, value in [("channel", self._channel), *metadata]:
            encoded.request.parameters[name].string_param = value
        if self._idle_timer:
            self._idle_timer.cancel()
        member = self._members[encoded.request.id] = Member(self, encoded, listener)
        self._wanted.add(member)
        self._send(encoded.request)
        return member

    def release(self, member: "Member", *, abort: bool) -> None:
        """Note that nobody listens to a generation any more, and abort it if it is running."""
        loop = asyncio.get_running_loop()
        self._wanted.discard(member)
        if self._unsent.pop(member.id, None):
            loop.call_soon(member.end)
        elif abort:
            if not self._to_abort:
                loop.call_soon(self._send_aborts)
            self._to_abort.append(member.id)
        if not self._wanted:
            self._idle_timer = loop.call_later(CLOSE_AFTER_IDLE_S, self.close)

    def close(self) -> None:
        """End the request stream. Triton ends the call once it has answered every request."""
        self._accepts_until = 0
        self._send_aborts()
        self._outgoing.put_nowait(None)

    def _send_aborts(self) -> None:
        if self._to_abort:
            fields, self._to_abort = {"operation": "abort", "ids": self._to_abort}, []
            request = token_protocol.message(self._model, fields)
            request.parameters["channel"].string_param = self._channel
            request.id = f"abort-{secrets.token_hex(8)}"
            self._send(request)

    def _send(self, request: Any) -> None:
        self._unsent[request.id] = request
        self._outgoing.put_nowait(request.id)

    async def _requests(self) -> AsyncIterator[list[Any]]:
        while request_id := await self._outgoing.get():
            if request_id in self._unsent:
                yield [self._unsent.pop(request_id)]
                if member := self._members.get(request_id):
                    member.mark_sent()

    async def _read_to_end(self, infer: Any) -> None:
        details: str | None = "the RPC ended before its generations did"
        try:
            async for response in infer(self._requests()):
                self._receive(response)
        except grpc.aio.AioRpcError as error:
            details = error.details()
        except asyncio.CancelledError:  # gRPC raises this when its channel is closed.
            details = "the RPC was cancelled"
        self._accepts_until = 0
        for member in list(self._members.values()):
            member.run_in_context(member.on_call_lost, details)

    def _receive(self, response: bytes) -> None:
        try:
            for report in token_protocol.reports_in(response):
                if member := self._members.get(report["id"]):
                    member.run_in_context(member.receive, report)
        except Exception:  # A response that cannot be read may have had anyone's tokens.
            log.exception("Unexpected error while reading a response")
            for member in list(self._wanted):
                member.run_in_context(member.abort_with, InternalError())

    def forget(self, member: "Member") -> None:
        self._members.pop(member.id, None)


class Member:
    """One generation on a `SharedRpc`. It has the interface of an `Rpc`, which is not shared."""

    was_cancelled = False

    def __init__(self, rpc: SharedRpc, encoded: EncodedRequest, listener: Listener) -> None:
        self.id: str = encoded.request.id
        self._rpc, self._read = rpc, encoded.read
        self._listener: Listener | None = listener
        # Callbacks run in the HTTP request's context, so that their log lines carry its id.
        self.run_in_context = copy_context().run
        self.sending: asyncio.Future[None] = asyncio.Future()
        self.task: asyncio.Future[None] = asyncio.Future()  # Completes when the backend is done.
        self.unwanted_responses = self._next_index = 0
        self._early: dict[int, Report] = {}  # Updates by index, until those before them have come.

    def stop(self) -> None:
        """End the generation if it is still running."""
        if self._listener:
            self._detach(abort=True)
            # A frozen Triton would never confirm the abort.
            asyncio.get_running_loop().call_later(GRACE_AFTER_STOP_S, self.end)

    def notify_frozen(self) -> None:
        if self._listener:
            self._listener.on_replica_frozen()

    def mark_sent(self) -> None:
        if not self.sending.done():
            self.sending.set_result(None)

    def abort_with(self, error: GatewayError) -> None:
        if listener := self._listener:
            self.stop()
            listener.on_failure(error)

    def on_call_lost(self, details: str | None) -> None:
        if listener := self.end():
            self._fail(listener, errors.lost(details))

    def receive(self, report: Report) -> None:
        """Take an update, and pass on all those that are now in order."""
        early = self._early
        early[report.get("index", self._next_index)] = report
        while self._next_index in early:
            report, self._next_index = early.pop(self._next_index), self._next_index + 1
            listener = self.end() if "finish" in report else self._listener
            if listener is None:
                self.unwanted_responses += 1
                continue
            try:
                if isinstance(chunk := self._read(report), GatewayError):
                    self._fail(listener, chunk)
                    continue
                self._rpc.breaker.has_seen_output = True
                if chunk.final:
                    self._rpc.breaker.record(None)
                listener.on_chunk(chunk)
            except Exception:  # A bug must neither harm other streams nor leave a client waiting.
                log.exception("Unexpected error while handling a response")
                self.stop()
                listener.on_failure(InternalError())

    def _fail(self, listener: Listener, error: GatewayError) -> None:
        self._rpc.breaker.record(error)
        listener.on_failure(error)

    def _detach(self, *, abort: bool) -> None:
        self._listener = None
        self.mark_sent()
        self._rpc.release(self, abort=abort)

    def end(self) -> Listener | None:
        """Note that the backend is done with the generation. Returns its listener, if any."""
        if listener := self._listener:
            self._detach(abort=False)
        self._rpc.forget(self)
        if not self.task.done():
            self.task.set_result(None)
        return listener
