"""What ASGI cannot do: drop a client that stalls, and write to one without a task of its own."""

import asyncio
import re
from collections import deque
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gateway.call_batcher import CallBatcher

CHUNK_WRITER = "gateway.chunk_writer"  # Its key in each request's scope.
H2C = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class ChunkWriter:
    """Adds to a chunked response, past all middleware: one that rewrites bodies cannot be used."""

    def __init__(self, transport: asyncio.Transport, writes: CallBatcher) -> None:
        self._transport, self._writes = transport, writes

    def write(self, data: bytes) -> int:
        """Returns how many bytes wait for the client to read."""
        if data:
            self._writes.add(self._send, b"%x\r\n%b\r\n" % (len(data), data))
        return self._transport.get_write_buffer_size()

    def flush(self) -> None:
        """Needed between `write` and ASGI's `send`, which would overtake it."""
        self._writes.run()

    def _send(self, chunk: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(chunk)


class Connection(HttpToolsProtocol):
    def __init__(self, *, timeout_s: float, writes: CallBatcher, **options: Any) -> None:
        super().__init__(**options)
        self._timeout_s, self._writes = timeout_s, writes
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        self._cycles: deque[RequestResponseCycle] = deque()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect("request")

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:  # Even blank lines start the clock.
            data = _without_h2c(data)
            self._expect("request")
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._expect("request")
        super().on_message_begin()
        writer = ChunkWriter(self.transport, self._writes)
        self.scope[CHUNK_WRITER] = writer  # type: ignore[literal-required]

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        while self._cycles and self._cycles[0].response_complete:
            self._cycles.popleft()
        if self.cycle is not None:
            self._cycles.append(self.cycle)

    def on_message_complete(self) -> None:
        self._met("request")
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._expect("reading")
        super().pause_writing()

    def resume_writing(self) -> None:
        self._met("reading")
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._met("request")
        self._met("reading")
        for cycle in self._cycles:  # Of pipelined requests, uvicorn tells only the newest.
            if not cycle.response_complete:
                cycle.disconnected = True
                cycle.message_event.set()
        super().connection_lost(exc)

    def _expect(self, what: str) -> None:
        if what not in self._deadlines:
            # `close` would wait for the client to read what is buffered.
            self._deadlines[what] = self.loop.call_later(self._timeout_s, self.transport.abort)

    def _met(self, what: str) -> None:
        if deadline := self._deadlines.pop(what, None):
            deadline.cancel()


def _without_h2c(data: bytes) -> bytes:
    """Java's client offers HTTP/2 by default, and at that offer the parser drops the body."""
    head_end = data.find(b"\r\n\r\n")
    offer = H2C.search(data, 0, len(data) if head_end < 0 else head_end + 2)
    return data[: offer.start()] + data[offer.end() :] if offer else data
