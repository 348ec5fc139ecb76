"""An extension of uvicorn's HTTP/1.1 protocol, for two things that ASGI cannot do.

It disconnects a client that stalls while sending or reading, and it lets a reply write to the
socket without an asyncio task. It relies on uvicorn's internals, so that version is capped.
"""

import asyncio
import re
import weakref
from collections import deque
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gateway.call_batcher import CallBatcher

CHUNK_WRITER = "gateway.chunk_writer"  # The ASGI scope key of a request's ChunkWriter.
H2C = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class ChunkWriter:
    """Writes body chunks straight to the socket, so middleware can neither see nor edit them."""

    def __init__(self, transport: asyncio.Transport, writes: CallBatcher) -> None:
        self._transport, self._writes = transport, writes
        self._waiting: list[bytes] = []
        # Set for an HTTP/1.0 request. It is weak, because the cycle's scope holds this writer.
        self.http_1_0_cycle: RequestResponseCycle | None = None

    def framing_headers(self) -> list[tuple[bytes, bytes]]:
        """Choose how the body is framed, and return the headers that say so.

        HTTP/1.0, which nginx uses by default, has no chunks: its body ends with the connection.
        """
        if self.http_1_0_cycle is None:
            return [(b"transfer-encoding", b"chunked")]
        self.http_1_0_cycle.chunked_encoding = False
        return []

    def write(self, data: bytes) -> int:
        """Queue bytes for the next chunk, and return how many the client has yet to read."""
        if data:
            self._waiting.append(data)
            if len(self._waiting) == 1:
                self._writes.add(self.flush)
        return self._transport.get_write_buffer_size()

    def flush(self) -> None:
        """Write what is queued as one chunk. Call this before an ASGI `send`, to keep the order."""
        data, self._waiting = b"".join(self._waiting), []
        if data and not self._transport.is_closing():
            is_chunked = self.http_1_0_cycle is None
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if is_chunked else data)


class HttpProtocol(HttpToolsProtocol):
    """One client connection, with deadlines for receiving a request and for reading a reply."""

    def __init__(self, *, timeout_s: float, writes: CallBatcher, **options: Any) -> None:
        super().__init__(**options)
        self._timeout_s, self._writes = timeout_s, writes
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        self._cycles: deque[RequestResponseCycle] = deque()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_deadline("request")

    def data_received(self, data: bytes) -> None:
        # Any bytes between requests, even blank lines, start the deadline for receiving a request.
        if self.cycle is None or self.cycle.response_complete:
            data = _without_h2c(data)
            self._start_deadline("request")
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._start_deadline("request")
        super().on_message_begin()
        self._writer = ChunkWriter(self.transport, self._writes)
        self.scope[CHUNK_WRITER] = self._writer  # type: ignore[literal-required]

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        while self._cycles and self._cycles[0].response_complete:
            self._cycles.popleft()
        if self.cycle is not None:
            self._cycles.append(self.cycle)
            if self.scope["http_version"] == "1.0":
                self._writer.http_1_0_cycle = weakref.proxy(self.cycle)

    def on_message_complete(self) -> None:
        self._clear_deadline("request")
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._start_deadline("reading")
        super().pause_writing()

    def resume_writing(self) -> None:
        self._clear_deadline("reading")
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._clear_deadline("request")
        self._clear_deadline("reading")
        # uvicorn reports a disconnect only to the newest pipelined request, so tell them all.
        for cycle in self._cycles:
            if not cycle.response_complete:
                cycle.disconnected = True
                cycle.message_event.set()
        super().connection_lost(exc)

    def _start_deadline(self, what: str) -> None:
        if what not in self._deadlines:
            # Use `abort`, because `close` would wait for the client to read what is buffered.
            self._deadlines[what] = self.loop.call_later(self._timeout_s, self.transport.abort)

    def _clear_deadline(self, what: str) -> None:
        if deadline := self._deadlines.pop(what, None):
            deadline.cancel()


def _without_h2c(data: bytes) -> bytes:
    """Remove an `Upgrade: h2c` header, which makes httptools drop the body. Java sends one."""
    head_end = data.find(b"\r\n\r\n")
    offer = H2C.search(data, 0, len(data) if head_end < 0 else head_end + 2)
    return data[: offer.start()] + data[offer.end() :] if offer else data
