"""Drops a client that stops sending or reading. ASGI cannot, so this extends uvicorn's protocol."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class Connection(HttpToolsProtocol):
    def __init__(self, *, timeout_s: float, **options: Any) -> None:
        super().__init__(**options)
        self._timeout_s = timeout_s
        self._deadlines: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect("request")

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:  # Even blank lines start the clock.
            self._expect("request")
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._expect("request")
        super().on_message_begin()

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

    def _expect(self, what: str) -> None:
        if what not in self._deadlines:
            # `close` would wait for the client to read what is buffered.
            self._deadlines[what] = self.loop.call_later(self._timeout_s, self.transport.abort)

    def _met(self, what: str) -> None:
        if deadline := self._deadlines.pop(what, None):
            deadline.cancel()
