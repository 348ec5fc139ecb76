"""HTTP responses that run a request's generations for as long as its client stays connected.

Updates are pushed to a reply by plain function calls. The request's asyncio task sleeps from the
headers to the end of the body, so a token wakes neither that task nor any middleware.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from contextlib import closing
from dataclasses import replace
from time import monotonic

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway import request_context
from gateway.api.common.chunk_writer import CHUNK_WRITER, ChunkWriter
from gateway.api.common.disconnects import watch_for_disconnect
from gateway.api.common.encoding import EVENT_STREAM_HEADERS, json_response
from gateway.api.common.responder import Responder, Result
from gateway.api.common.router import envelope_for
from gateway.errors import GatewayError, InternalError, Overloaded
from gateway.generation.admission import Admission
from gateway.generation.batch import Batch
from gateway.generation.generation import Generation
from gateway.generation.update import Update
from gateway.generation.watchdog import Watchdog
from gateway.grammar.checker import GrammarChecker
from gateway.keys.keyring import Key
from gateway.keys.meter import Meter
from gateway.keys.quotas import Quotas
from gateway.stream import Finish

log = logging.getLogger(__name__)

# The backpressure limit: how many bytes of events may queue for a client whose socket is full.
BACKLOG_BYTES_PER_STREAM = 2**20
TOO_SLOW = (
    "The client is reading this stream too slowly, and too much output has queued up. Read faster, "
    "or ask for fewer tokens."
)
KEEP_ALIVE_AFTER_S = 15
# The most tokens of an unstreamed reply to render on the event loop. Longer replies use a thread.
RENDERED_INLINE_TOKENS = 256
RAW_HEADERS = Headers(EVENT_STREAM_HEADERS).raw


class Reply(Response, ABC):
    """Prepares and runs a request's generations, and cancels them if the client leaves."""

    def __init__(
        self,
        responder: Responder,
        key: Key | None,
        admission: Admission,
        quotas: Quotas,
        checker: GrammarChecker,
    ) -> None:
        super().__init__()
        self._responder, self._key, self._batch = responder, key, Batch(responder.generations)
        self._admission, self._quotas, self._checker = admission, quotas, checker
        # The generation error that ends the whole request, if `fails_fast` is set.
        self._error: GatewayError | None = None
        self._client_left = False
        self._preparing: asyncio.Timeout | None = None
        self._done: asyncio.Future[None] = asyncio.Future()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        leaving = watch_for_disconnect(scope)
        if leaving.done():
            raise ClientDisconnect
        leaving.add_done_callback(self._on_client_left)
        try:
            await self._prepare_and_queue()
            await self._respond(scope, receive, send)
        finally:
            leaving.remove_done_callback(self._on_client_left)
            self._batch.close()

    @abstractmethod
    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    @abstractmethod
    def _on_update(self, position: int, update: Update) -> None: ...

    async def _prepare_and_queue(self) -> None:
        """Prepare each generation, and then wait in the admission queue for free stream slots.

        A client's disconnect cancels either step.
        """
        context, limits = request_context.current(), self._key.settings if self._key else None
        try:
            async with asyncio.timeout(None) as self._preparing:
                context.phase_starts["grammar"] = monotonic()
                for position, generation in enumerate(self._batch.generations):
                    self._admission.check(limits, self._batch.size)
                    with self._responder.error_context(position):
                        await generation.prepare(self._checker)
                context.phase_starts["queue"] = monotonic()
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
        self._batch.start(self._on_update, self._meter_for)
        return closing(self._batch)

    def _meter_for(self, generation: Generation) -> Meter | None:
        model_name, prompt_tokens = generation.model.names[0], len(generation.request.prompt_ids)
        return Meter(self._key, self._quotas, model_name, prompt_tokens) if self._key else None

    def _on_ending(self, position: int, update: Update) -> None:
        """Handle a generation's last update before rendering, and end the reply if it is over."""
        if isinstance(update.ending, Finish) and self._key and not self._key.is_alone:
            # A hit in a cache that keys share would tell one of them about another's prompt.
            dialects = self._batch.generations[position].model.fleet.dialects
            if not dialects or any("cache_salt" in dialect.missing for dialect in dialects):
                update.ending = replace(update.ending, cached_tokens=None)
        if isinstance(update.ending, GatewayError) and self._responder.fails_fast:
            self._error = update.ending
        if (self._error or self._batch.is_done) and not self._done.done():
            self._done.set_result(None)

    def _raise_if_client_left(self) -> None:
        if self._client_left:
            raise ClientDisconnect

    def _on_client_left(self, _: asyncio.Future[None]) -> None:
        if not self._done.done():
            self._client_left = True
            self._done.set_result(None)
            if self._preparing:
                self._preparing.reschedule(0)


class UnstreamedReply(Reply):
    """Collects every update, and answers with one JSON body."""

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        results = self._results = [Result() for _ in self._batch.generations]
        with self._running():
            await self._done
        self._raise_if_client_left()
        if self._error:
            text = next(result.text for result in results if result.ending is self._error)
            response = envelope_for(scope).response(self._error, text)
        elif sum(len(r.tokens) + len(r.prompt_scores) for r in results) <= RENDERED_INLINE_TOKENS:
            response = self._render()
        else:
            response = await asyncio.to_thread(self._render)
        await response(scope, receive, send)

    def _render(self) -> Response:
        return json_response(self._responder.body(self._results))

    def _on_update(self, position: int, update: Update) -> None:
        if not self._done.done():
            if update.ending is not None:
                self._on_ending(position, update)
            self._results[position].add(update)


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
