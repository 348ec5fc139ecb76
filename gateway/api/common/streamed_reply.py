"""A reply that is sent as server-sent events, with keep-alives and a limit on slow clients."""

import asyncio
import logging
from time import monotonic

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from gateway.api.common.chunk_writer import CHUNK_WRITER, ChunkWriter
from gateway.api.common.encoding import EVENT_STREAM_HEADERS
from gateway.api.common.reply import Reply
from gateway.api.common.router import envelope_for
from gateway.errors import InternalError, Overloaded
from gateway.generation.update import Update
from gateway.generation.watchdog import Watchdog
from gateway.stream import Finish

log = logging.getLogger(__name__)

# The backpressure limit: how many bytes of events may queue for a client whose socket is full.
BACKLOG_BYTES_PER_STREAM = 2**20
TOO_SLOW = (
    "The client is reading this stream too slowly, and too much output has queued up. Read faster, "
    "or ask for fewer tokens."
)
KEEP_ALIVE_AFTER_S = 15
RAW_HEADERS = Headers(EVENT_STREAM_HEADERS).raw


class StreamedReply(Reply):
    """Sends updates as server-sent events, as they arrive."""

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer: ChunkWriter = scope[CHUNK_WRITER]
        self._scope, responder = scope, self._responder
        self._backlog_limit = BACKLOG_BYTES_PER_STREAM * self._batch.size
        self._has_tokens = False
        self._finishes: dict[int, Finish] = {}
        self._early_events = bytearray()  # The events that are ready before the headers are sent.
        self._can_start: asyncio.Future[None] = asyncio.Future()
        self._done.add_done_callback(self._start)
        self._writer: ChunkWriter | None = None
        self._keep_alive = Watchdog(KEEP_ALIVE_AFTER_S, lambda: self._write(responder.keep_alive()))
        try:
            with self._running():
                # The headers wait for the first event, so an early error gets its own HTTP status.
                await self._can_start
                self._raise_if_client_left()
                error = self._error
                if error and not (self._has_tokens or responder.streams_early_error(error)):
                    await envelope_for(scope).response(error)(scope, receive, send)
                    return
                headers = RAW_HEADERS + writer.framing_headers()
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                self._writer = writer
                writer.write(bytes(self._early_events))
                self._early_events.clear()
                await self._done
        finally:
            self._keep_alive.cancel()
            self._done.remove_done_callback(self._start)
        self._raise_if_client_left()
        if last_events := await responder.conclude():
            writer.write(last_events)
        writer.flush()
        await send({"type": "http.response.body"})

    def _on_update(self, position: int, update: Update) -> None:
        if self._done.done():
            return
        # An exception here is caught by the gRPC reader, which ends the generation with an error.
        if update.ending is None:
            events = self._responder.events(position, update)
        else:
            events = self._last_events(position, update)
        if update.token and not self._has_tokens:
            self._has_tokens = True
            # Exempt the first events from the backpressure limit, as they may echo a long prompt.
            self._backlog_limit += len(events)
        backlog = self._writer.write(events) if self._writer else self._write(events)
        if backlog > self._backlog_limit:
            self._batch.generations[position].fail(Overloaded(TOO_SLOW))
        # Postpone the keep-alive only if bytes were sent: a held-back token may produce no event.
        if events:
            self._keep_alive.last_activity = monotonic()

    def _last_events(self, position: int, update: Update) -> bytes:
        self._on_ending(position, update)
        responder, finishes, ending = self._responder, self._finishes, update.ending
        try:
            events = responder.events(position, update)
            if isinstance(ending, Finish):
                finishes[position] = ending
                if self._batch.is_done:
                    events += responder.closing_events([finishes[n] for n in sorted(finishes)])
                return events
        except Exception:  # A bug in rendering must still end the stream with an error event.
            log.exception("Unexpected error while rendering a stream's last events")
            events, ending = b"", InternalError()
            self._on_ending(position, Update(ending=ending))
        assert ending
        return events + responder.error_event(position, envelope_for(self._scope).body(ending))

    def _write(self, events: bytes) -> int:
        """Queue events for the client, and return how many bytes are waiting to be sent."""
        if self._writer:
            return self._writer.write(events)
        if events or self._has_tokens:
            self._start()
        self._early_events += events
        return len(self._early_events)

    def _start(self, *_: object) -> None:
        """Let the response begin, because it has an event or has ended."""
        if not self._can_start.done():
            self._can_start.set_result(None)
