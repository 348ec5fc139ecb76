"""What ASGI cannot do: drop a client that stalls, and write to one without a task of its own."""

import asyncio
import re
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.rounds import Rounds

CONNECTION = "gateway.connection"  # Its key in each request's scope.
H2C = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    def __init__(self, *, timeout_s: float, writes: Rounds, **options: Any) -> None:
        super().__init__(**options)
        self._timeout_s, self._writes = timeout_s, writes
        self._deadlines: dict[str, asyncio.TimerHandle] = {}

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
        self.scope[CONNECTION] = self  # type: ignore[literal-required]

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
        super().connection_lost(exc)

    def write_chunk(self, data: bytes) -> int:
        """Adds to a chunked response, and returns how many bytes wait for the client to read.

        It goes past all middleware, so one that rewrites bodies, such as gzip, cannot be added.
        """
        if data:
            self._writes.add(self._write, b"%x\r\n%b\r\n" % (len(data), data))
        return self.transport.get_write_buffer_size()

    def flush(self) -> None:
        """Needed between `write_chunk` and ASGI's `send`, which would overtake it."""
        self._writes.run()

    def _write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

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
