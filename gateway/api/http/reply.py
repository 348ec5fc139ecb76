"""Replies that run a batch for as long as the client stays, in any wire format.

Tokens are pushed here by plain calls. The request's task sleeps between the reply's two ends, so a
token wakes neither it nor the framework's coroutines around it.
"""

import asyncio
from abc import ABC, abstractmethod
from contextlib import closing
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.api.http.encoding import json_response
from gateway.api.http.errors import error_response
from gateway.api.http.protocol import CHUNK_WRITER, ChunkWriter
from gateway.api.http.responder import Responder, Result
from gateway.errors import GatewayError, Overloaded
from gateway.generation.admission import Admission
from gateway.generation.batch import Batch
from gateway.generation.generation import Ending
from gateway.generation.watchdog import Watchdog
from gateway.stream import Token

# What may wait for a client, beyond what its socket holds.
BACKLOG_BYTES_PER_STREAM = 2**20
COMMENT_AFTER_S = 15
COMMENT = b": waiting\n\n"
EVENT_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"transfer-encoding", b"chunked"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]

Fault = Exception | type[Exception]


class Reply(Response, ABC):
    def __init__(self, call: Responder, admission: Admission) -> None:
        super().__init__()
        self._call, self._admission = call, admission
        self._unended = len(call.generations)
        self._error: GatewayError | None = None  # The one that ended a call that fails as one.
        # Its result is what the request's task must raise, if anything.
        self._over: asyncio.Future[Fault | None] = asyncio.Future()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watching = asyncio.create_task(self._notice_leaving(receive))
        try:
            await self._check_grammars()
            await self._respond(scope, receive, send)
        finally:
            watching.cancel()

    @abstractmethod
    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    @abstractmethod
    def _take(self, position: int, tokens: list[Token], ending: Ending | None) -> None: ...

    async def _check_grammars(self) -> None:
        generations = self._call.generations
        for position, generation in enumerate(generations):
            self._admission.check(len(generations))
            with self._call.blame(position):
                await generation.check_grammar()
            if self._over.done():
                raise ClientDisconnect

    def _running(self) -> closing[Batch]:
        return closing(self._admission.start(self._call.generations, self._on_update))

    async def _until_over(self) -> None:
        if fault := await self._over:
            raise fault

    def _on_update(self, position: int, tokens: list[Token], ending: Ending | None) -> None:
        if self._over.done():
            return
        try:
            self._take(position, tokens, ending)
        except Exception as fault:  # It is this request's, and not Triton's.
            self._end(fault)
        if ending is not None:
            self._unended -= 1
            if isinstance(ending, GatewayError) and self._call.fails_as_one:
                self._error = ending
            if self._error or not self._unended:
                self._end()

    def _end(self, fault: Fault | None = None) -> None:
        if not self._over.done():
            self._over.set_result(fault)

    async def _notice_leaving(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._end(ClientDisconnect)  # An instance would hold us in a cycle, by its traceback.


class WholeReply(Reply):
    def __init__(self, call: Responder, admission: Admission) -> None:
        super().__init__(call, admission)
        self._tokens: list[list[Token]] = [[] for _ in call.generations]
        self._results: dict[int, Result] = {}

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._running():
            await self._until_over()
        results = self._results
        if self._error:
            *_, failed = results.values()
            response = error_response(scope["path"], self._error, failed.text)
        else:
            response = json_response(self._call.body([results[n] for n in sorted(results)]))
        await response(scope, receive, send)

    def _take(self, position: int, tokens: list[Token], ending: Ending | None) -> None:
        self._tokens[position] += tokens
        if ending is not None:
            self._results[position] = Result(self._tokens[position], ending)


class StreamedReply(Reply):
    def __init__(self, call: Responder, admission: Admission) -> None:
        super().__init__(call, admission)
        self._backlog_limit = BACKLOG_BYTES_PER_STREAM * len(call.generations)
        self._has_tokens = False
        self._held = bytearray()  # Events that came before the headers left.
        self._writer: ChunkWriter | None = None
        self._begun: asyncio.Future[Any] = asyncio.Future()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer: ChunkWriter = scope[CHUNK_WRITER]
        self._silence = Watchdog(COMMENT_AFTER_S, lambda: self._write(COMMENT))
        try:
            with self._running():
                # The headers wait, so that an early error comes with its own status.
                await asyncio.wait([self._begun, self._over], return_when=asyncio.FIRST_COMPLETED)
                if self._over.done():
                    await self._until_over()
                if self._error and not self._has_tokens:
                    await error_response(scope["path"], self._error)(scope, receive, send)
                    return
                await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
                self._writer = writer
                writer.write(bytes(self._held))
                self._held.clear()
                await self._until_over()
        finally:
            self._silence.cancel()
        writer.flush()
        await send({"type": "http.response.body"})

    def _take(self, position: int, tokens: list[Token], ending: Ending | None) -> None:
        if tokens:
            self._has_tokens = True
        events = self._call.events(position, tokens, ending)
        if self._write(events) > self._backlog_limit and ending is None:
            self._call.generations[position].fail(
                Overloaded("The client reads too slowly. Read, or ask for less.")
            )
        if events:  # A token that is held back may have none, and then the client hears nothing.
            self._silence.reset()

    def _write(self, events: bytes) -> int:
        """Returns how many bytes wait for the client."""
        if self._writer:
            return self._writer.write(events)
        if not self._begun.done():
            self._begun.set_result(None)
        self._held += events
        return len(self._held)
