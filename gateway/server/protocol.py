"""uvicorn's HTTP/1.1 protocol, extended with limits on slow clients and oversized requests.

It relies on uvicorn's internals, so uvicorn's version is capped.
"""

import asyncio
import logging
import weakref
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from gateway.api.common.chunk_writer import CHUNK_WRITER, ChunkWriter
from gateway.api.common.disconnects import DISCONNECT, Disconnect
from gateway.api.common.errors import DEFAULT_ENVELOPE
from gateway.call_batcher import CallBatcher
from gateway.errors import GatewayError, InvalidRequest, TooLarge
from gateway.observability import telemetry
from gateway.server.connections import CONNECTIONS, Connections

log = logging.getLogger(__name__)

FIRST_BYTE_AT = "gateway.first_byte_at"  # The ASGI scope key of the time when a request began.
MAX_HEAD_BYTES = 64 * 1024  # The limit on the request line and the headers together.
MAX_HEADERS = 256
MAX_PIPELINED = 64
TLS_LINGER_S = 2
LATE = {"request": "had not sent its whole request", "reading": "had stopped reading"}
HEAD_TOO_LARGE = (
    f"The request line and headers are over the limit of {MAX_HEAD_BYTES // 1024} KiB, or of "
    f"{MAX_HEADERS} headers. Send less."
)


class _ClosedBy:
    """Wraps an asyncio transport, replacing only its `close` method."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self._transport, self.close = transport, close

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class HttpProtocol(HttpToolsProtocol):
    """One client connection, with deadlines for receiving a request and for reading a reply."""

    def __init__(self, *, timeout_s: float, writes: CallBatcher, **options: Any) -> None:
        super().__init__(**options)
        self._timeout_s, self._writes = timeout_s, writes
        self._connections: Connections = self.app_state[CONNECTIONS]
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        self._cycles: deque[RequestResponseCycle] = deque()
        # How many more bytes the client may send of the request line and headers, or of the
        # trailers.
        self._head_room = MAX_HEAD_BYTES
        self._is_refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._disconnect = Disconnect(self.flow)
        self._start_deadline("request")
        self._connections.opened(transport)

    def data_received(self, data: bytes) -> None:
        # Any bytes between requests, even blank lines, start the deadline for receiving a request.
        if self.cycle is None or self.cycle.response_complete:
            self._start_deadline("request")
        self._unset_keepalive_if_required()
        while data and not self._is_refused:
            piece, data = data[: self._head_room], data[self._head_room :]
            self._head_room -= len(piece)
            data = self._parse(piece) + data
            if not self._head_room:
                self._refuse(431, TooLarge(HEAD_TOO_LARGE))

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            raise TooLarge
        self._unset_keepalive_if_required()
        self._start_deadline("request")
        super().on_message_begin()
        self._writer = ChunkWriter(self.transport, self._writes)
        self.scope[CHUNK_WRITER] = self._writer  # type: ignore[literal-required]
        self.scope[DISCONNECT] = self._disconnect  # type: ignore[literal-required]
        self.scope[FIRST_BYTE_AT] = monotonic()  # type: ignore[literal-required]

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == MAX_HEADERS:
            raise TooLarge
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._head_room = MAX_HEAD_BYTES
        super().on_headers_complete()
        while self._cycles and self._cycles[0].response_complete:
            self._cycles.popleft()
        if not self.parser.should_upgrade():
            self._cycles.append(self.cycle)
            if self.scope["http_version"] == "1.0":
                self._writer.http_1_0_cycle = weakref.proxy(self.cycle)
            if not self.cycle.keep_alive:
                self.cycle.transport = _ClosedBy(self.transport, self._close_after_request)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._head_room = MAX_HEAD_BYTES
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._head_room = MAX_HEAD_BYTES
        self._clear_deadline("request")
        # If the reply ended before the request's body did, start the keep-alive timer again.
        if self.cycle.response_complete:
            self.on_response_complete()
        else:
            self._connections.mark_busy(self.transport)
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete or self.cycle.more_body:
            self._connections.mark_waiting(self.transport)

    def pause_writing(self) -> None:
        self._start_deadline("reading")
        super().pause_writing()

    def resume_writing(self) -> None:
        self._clear_deadline("reading")
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._clear_deadline("request")
        self._clear_deadline("reading")
        self._unset_keepalive_if_required()
        self._connections.closed(self.transport)
        self._disconnect.future.set_result(None)
        # uvicorn reports a disconnect only to the newest pipelined request, so tell them all.
        for cycle in self._cycles:
            if not cycle.response_complete:
                cycle.disconnected = True
                cycle.message_event.set()
            # Drop any `_ClosedBy` wrapper around the transport, to break a reference cycle.
            cycle.transport = self.transport
        super().connection_lost(exc)

    def _should_upgrade(self) -> bool:
        """Keep uvicorn from running a request that has `Upgrade`, until it is parsed without it."""
        return True

    def _parse(self, data: bytes) -> bytes:
        """Feed the HTTP parser. Returns the bytes to parse again, if the request had `Upgrade`."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            if self.scope["method"] != "CONNECT":
                return self._head_without_upgrade() + data[offer.args[0] :]
            self._refuse(400, InvalidRequest("The gateway is not a proxy."))
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, TooLarge):
                self._refuse(431, TooLarge(HEAD_TOO_LARGE))
            else:
                self._refuse(400, InvalidRequest("The request is not valid HTTP/1.1."))
        return b""

    def _head_without_upgrade(self) -> bytes:
        """Reset the parser, and return the request line and headers without `Upgrade`.

        httptools skips the body of a request that has that header, so the request is parsed again.
        """
        self.parser = httptools.HttpRequestParser(self)
        # Give the new HTTP parser the same leniency that uvicorn gives its own.
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        method, version = self.scope["method"].encode(), self.scope["http_version"].encode()
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([b"%b %b HTTP/%b" % (method, self.url, version), *headers, b"", b""])

    def _refuse(self, status: int, error: GatewayError) -> None:
        """Answer a request that cannot be parsed, and discard whatever else the client sends."""
        if self._is_refused:
            return
        self._is_refused = True
        telemetry.record_refusal("", error)
        unfinished = [cycle for cycle in self._cycles if not cycle.response_complete]
        if self.pipeline or any(cycle.response_started for cycle in unfinished):
            self.transport.abort()
            return
        body = DEFAULT_ENVELOPE.response(error).body
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        self.transport.write(STATUS_LINE[status] + head % len(body) + body)
        if unfinished:
            self.transport.close()
        else:
            self._linger()

    def _close_after_request(self) -> None:
        if "request" in self._deadlines and not self.transport.is_closing():
            self._linger()
        else:
            self.transport.close()

    def _linger(self) -> None:
        """Discard input until the client closes, since closing first could lose it the response."""
        self._is_refused = True
        self._start_deadline("request")
        if self.transport.can_write_eof():  # TLS cannot close one direction alone.
            self.transport.write_eof()
        else:
            self.loop.call_later(TLS_LINGER_S, self.transport.close)

    def _start_deadline(self, what: str) -> None:
        if what not in self._deadlines:
            self._deadlines[what] = self.loop.call_later(self._timeout_s, self._time_out, what)

    def _time_out(self, what: str) -> None:
        if self.scope and not self._is_refused:
            log.info("A client was disconnected at --client-timeout, because it %s.", LATE[what])
        self.transport.abort()  # Abort, since `close` would wait for the client to read its reply.

    def _clear_deadline(self, what: str) -> None:
        if deadline := self._deadlines.pop(what, None):
            deadline.cancel()
