"""Writing a streamed reply to its socket without an asyncio task, which ASGI cannot do."""

import asyncio

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from gateway.call_batcher import CallBatcher

CHUNK_WRITER = "gateway.chunk_writer"  # The ASGI scope key of a request's ChunkWriter.


class ChunkWriter:
    """Writes a streamed reply straight to the socket, so middleware can neither see nor edit it."""

    def __init__(self, transport: asyncio.Transport, writes: CallBatcher) -> None:
        self._transport, self._writes = transport, writes
        self._waiting: list[bytes] = []
        # uvicorn's request cycle, set only for an HTTP/1.0 request. It is a weak proxy, because the
        # cycle's ASGI scope holds this writer.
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
        """Queue bytes for the next HTTP chunk, and return how many the client has yet to read."""
        if data:
            self._waiting.append(data)
            if len(self._waiting) == 1:
                self._writes.add(self.flush)
        return self._transport.get_write_buffer_size()

    def flush(self) -> None:
        """Write the queued bytes as one HTTP chunk, so that no ASGI `send` can overtake them.

        Call this before each `send`.
        """
        data, self._waiting = b"".join(self._waiting), []
        if data and not self._transport.is_closing():
            is_chunked = self.http_1_0_cycle is None
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if is_chunked else data)
