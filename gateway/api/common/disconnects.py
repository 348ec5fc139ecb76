"""Noticing that a client has left, once its request's body has been read."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Receive


@contextmanager
def watching_for_disconnect(receive: Receive) -> Iterator[asyncio.Task[None]]:
    """An asyncio task that finishes when the HTTP client disconnects."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    watching = asyncio.create_task(watch())
    try:
        yield watching
    finally:
        watching.cancel()
