"""The embedded store: one `MemoryStore` for all the workers of a gateway, with no other server.

A single worker has it in its own memory. With several, the parent process has it, and they call it
over a Unix socket in a folder that only the gateway's user can open. So nothing is written to disk,
the store ends with the gateway, and a closed connection shows that a worker has died.
"""

import asyncio
import os
import pickle
import socket
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from gateway.config.settings import ServerSettings
from gateway.errors import SetupError
from gateway.observability import metrics
from gateway.store.memory import MemoryStore

P = ParamSpec("P")
T = TypeVar("T")

# The longest wait for the parent process. Loading a tokenizer can hold its GIL for seconds.
TIMEOUT_S = 5
DROP_EXPIRED_EVERY_S = 1
CLOSED = (asyncio.IncompleteReadError, ConnectionError)


class EmbeddedStore:
    """A worker's way to the embedded store. `socket_path` is None if it is the only worker."""

    def __init__(self, settings: ServerSettings, socket_path: Path | None = None) -> None:
        self._path, self._own = socket_path, None if socket_path else _new_store(settings)
        self._awaited: deque[asyncio.Future[Any]] = deque()  # Answers come in the calls' order.

    def call(
        self, method: Callable[Concatenate[MemoryStore, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T | None]:
        """Run a method of `MemoryStore`. Its result need not be awaited, and is None on failure."""
        result: asyncio.Future[T | None] = asyncio.Future()
        if self._own:
            result.set_result(method(self._own, *args, **kwargs))
        elif self._writer.is_closing():
            result.set_result(None)
        else:
            _write(self._writer, (method, args, kwargs))
            self._awaited.append(result)
        return result

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if self._own:
            task = asyncio.create_task(_drop_expired(self._own))
        else:
            reader, self._writer = await asyncio.open_unix_connection(self._path)
            _write(self._writer, os.getpid())
            task = asyncio.create_task(self._read_answers(reader))
        try:
            yield
        finally:
            task.cancel()

    async def _read_answers(self, reader: asyncio.StreamReader) -> None:
        try:
            with suppress(*CLOSED):
                while True:
                    answer = await _read(reader)
                    self._awaited.popleft().set_result(answer)
        finally:
            self._writer.close()
            while self._awaited:
                self._awaited.popleft().set_result(None)


async def answer_to(call: asyncio.Future[T | None]) -> T | None:
    """The result of `EmbeddedStore.call`, or None if the store does not answer in time."""
    if not call.done():
        await asyncio.wait([call], timeout=TIMEOUT_S)
    if (answer := call.result() if call.done() else None) is None:
        metrics.EMBEDDED_STORE_ERRORS.inc()
    return answer


def serve_workers(settings: ServerSettings, socket_path: Path) -> None:
    """Keep the store on a thread of the parent process, for as long as that runs."""
    listener, store = socket.socket(socket.AF_UNIX), _new_store(settings)
    try:
        listener.bind(str(socket_path))
    except OSError as error:
        raise SetupError(f"Cannot make {socket_path} ({error}): set a shorter TMPDIR.") from error
    listener.listen()

    async def serve() -> None:
        async with await asyncio.start_unix_server(partial(_serve_worker, store), sock=listener):
            await _drop_expired(store)

    threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()


async def _serve_worker(
    store: MemoryStore, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    process_id = 0
    try:
        with suppress(*CLOSED):
            process_id = await _read(reader)
            while True:
                method, args, kwargs = await _read(reader)
                _write(writer, method(store, *args, **kwargs))
                await writer.drain()
    finally:
        store.forget_worker(process_id)
        writer.close()


def _new_store(settings: ServerSettings) -> MemoryStore:
    return MemoryStore(settings.response_store_mib * 2**20, settings.response_ttl)


async def _drop_expired(store: MemoryStore) -> None:
    while True:
        await asyncio.sleep(DROP_EXPIRED_EVERY_S)
        store.drop_expired()


def _write(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(4) + data)


async def _read(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
