"""HTTP responses that run a request's generations for as long as its client stays connected.

Tokens are pushed to a reply by plain function calls. The request's asyncio task sleeps from the
headers to the end of the body, so a token wakes neither that task nor any middleware.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from contextlib import closing
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.api.common.chunk_writer import CHUNK_WRITER, ChunkWriter
from gateway.api.common.disconnects import watching_for_disconnect
from gateway.api.common.encoding import EVENT_STREAM_HEADERS, json_response
from gateway.api.common.responder import Responder, Result
from gateway.api.common.router import envelope_for
from gateway.errors import GatewayError, InternalError, Overloaded
from gateway.generation.admission import Admission
from gateway.generation.batch import Batch
from gateway.generation.leg import Ending
from gateway.generation.watchdog import Watchdog
from gateway.keys.keyring import Key
from gateway.observability import request_record
from gateway.stream import Token

log = logging.getLogger(__name__)

# The backpressure limit: how many bytes of events may queue for a client whose socket is full.
BACKLOG_BYTES_PER_STREAM = 2**20
KEEP_ALIVE_AFTER_S = 15
RENDERED_INLINE_TOKENS = 256  # A longer unstreamed reply is rendered on a thread.
RAW_HEADERS = Headers(EVENT_STREAM_HEADERS).raw


class Reply(Response, ABC):
    """Prepares and runs a request's generations, and cancels them if the client leaves."""

    def __init__(self, responder: Responder, admission: Admission, key: Key | None) -> None:
        super().__init__()
        self._responder, self._admission, self._key = responder, admission, key
        self._batch = Batch(responder.generations, shows_cache_hits=not key or key.sees_cache_hits)
        # The generation error that ends the whole request, if `fails_fast` is set.
        self._error: GatewayError | None = None
        self._client_left = False
        self._preparing: asyncio.Timeout | None = None
        self._done: asyncio.Future[None] = asyncio.Future()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._envelope = envelope_for(scope)
        with watching_for_disconnect(receive) as leaving, closing(self._batch):
            leaving.add_done_callback(self._on_client_left)
            await self._prepare_and_queue()
            await self._respond(scope, receive, send)

    @abstractmethod
    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    @abstractmethod
    def _take(self, position: int, tokens: list[Token], ending: Ending | None) -> None: ...

    async def _prepare_and_queue(self) -> None:
        """Prepare each generation, and wait for room. If the client leaves, both are cancelled."""
        record, limits = request_record.current(), self._key.settings if self._key else None
        try:
            async with asyncio.timeout(None) as self._preparing:
                record.begin("grammar")
                for position, generation in enumerate(self._batch.generations):
                    self._admission.check(limits, self._batch.size)
                    with self._responder.error_context(position):
                        await generation.prepare()
                record.begin("queue")
                await self._admission.admit(limits, self._batch)
        except TimeoutError:
            raise ClientDisconnect from None
        finally:
            self._preparing = None
        self._raise_if_client_left()

    def _running(self) -> closing[Batch]:
        if self._key:
            for model in {generation.model.names[0] for generation in self._batch.generations}:
                self._key.metrics[model].requests.inc()
        self._batch.start(self._on_update)
        return closing(self._batch)

    def _on_update(self, position: int, tokens: list[Token], ending: Ending | None) -> None:
        if self._done.done():
            return
        self._take(position, tokens, ending)
        if ending is not None and (self._error or self._batch.is_done):
            self._done.set_result(None)

    def _note_error(self, error: GatewayError) -> None:
        if self._responder.fails_fast:
            self._error = error

    def _raise_if_client_left(self) -> None:
        if self._client_left:
            raise ClientDisconnect

    def _on_client_left(self, leaving: asyncio.Task[None]) -> None:
        if not (leaving.cancelled() or self._done.done()):
            self._client_left = True
            self._done.set_result(None)
            if self._preparing:
                self._preparing.reschedule(0)


class UnstreamedReply(Reply):
    """Collects every token, and answers with one JSON body."""

    def __init__(self, responder: Responder, admission: Admission, key: Key | None) -> None:
        super().__init__(responder, admission, key)
        self._tokens: list[list[Token]] = [[] for _ in responder.generations]
        self._text_before_error = ""

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._running():
            await self._done
        self._raise_if_client_left()
        if self._error:
            response = self._envelope.response(self._error, self._text_before_error)
        else:
            results = list(map(Result, self._tokens, self._batch.endings()))
            scored = sum(len(each.prompt_scores) for each in self._responder.generations)
            if sum(map(len, self._tokens)) + scored <= RENDERED_INLINE_TOKENS:
                response = self._render(results)
            else:
                response = await asyncio.to_thread(self._render, results)
        await response(scope, receive, send)

    def _render(self, results: list[Result]) -> Response:
        return json_response(self._responder.body(results))

    def _take(self, position: int, tokens: list[Token], ending: Ending | None) -> None:
        self._tokens[position] += tokens
        if isinstance(ending, GatewayError):
            self._note_error(ending)
            self._text_before_error = Result(self._tokens[position], ending).text


class StreamedReply(Reply):
    """Sends tokens as server-sent events, as they arrive."""

    def __init__(self, responder: Responder, admission: Admission, key: Key | None) -> None:
        super().__init__(responder, admission, key)
        self._backlog_limit = BACKLOG_BYTES_PER_STREAM * len(responder.generations)
        self._has_tokens = False
        self._early_events = bytearray()  # Events that were ready before the headers were sent.
        self._writer: ChunkWriter | None = None
        self._first_write: asyncio.Future[Any] = asyncio.Future()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer: ChunkWriter = scope[CHUNK_WRITER]
        responder = self._responder
        self._keep_alive = Watchdog(KEEP_ALIVE_AFTER_S, lambda: self._write(responder.keep_alive()))
        try:
            with self._running():
                # The headers wait for the first event, so an early error gets its own HTTP status.
                first = [self._first_write, self._done]
                await asyncio.wait(first, return_when=asyncio.FIRST_COMPLETED)
                self._raise_if_client_left()
                error = self._error
                if error and not (self._has_tokens or responder.streams_early_error(error)):
                    await self._envelope.response(error)(scope, receive, send)
                    return
                headers = RAW_HEADERS + writer.framing_headers()
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                self._writer = writer
                writer.write(bytes(self._early_events))
                self._early_events.clear()
                await self._done
        finally:
            self._keep_alive.cancel()
        self._raise_if_client_left()
        writer.flush()
        await send({"type": "http.response.body"})

    def _take(self, position: int, tokens: list[Token], ending: Ending | None) -> None:
        try:
            events = self._responder.events(position, tokens, ending)
            if ending is not None:
                events += self._ending_events(position, ending)
        except Exception:  # A bug in rendering must still end the stream with an error event.
            log.exception("Unexpected error while rendering a stream's events")
            # Stop the generation. Its error ending then comes back here, and is sent as an event.
            if ending is None:
                self._responder.generations[position].fail(InternalError())
            else:
                self._write(self._ending_events(position, InternalError()))
            return
        if tokens and not self._has_tokens:
            self._has_tokens = True
            self._backlog_limit += len(events)  # The first events may repeat a long request.
        if self._write(events) > self._backlog_limit and ending is None:
            self._responder.generations[position].fail(
                Overloaded(
                    "The client is reading this stream too slowly, and too much output has queued "
                    "up. Read faster, or ask for fewer tokens."
                )
            )
        if events:  # A held-back token may produce no event, and the client then sees silence.
            self._keep_alive.reset()

    def _ending_events(self, position: int, ending: Ending) -> bytes:
        if isinstance(ending, GatewayError):
            self._note_error(ending)
            return self._responder.error_event(position, self._envelope.body(ending))
        return self._responder.closing_events(self._batch.endings()) if self._batch.is_done else b""

    def _write(self, events: bytes) -> int:
        """Queue events for the client, and return how many bytes are waiting to be sent."""
        if self._writer:
            return self._writer.write(events)
        if not self._first_write.done():
            self._first_write.set_result(None)
        self._early_events += events
        return len(self._early_events)
