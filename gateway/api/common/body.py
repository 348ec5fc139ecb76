"""Reading a JSON request body within limits, without blocking the running streams."""

import asyncio
import codecs
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import numpy as np
import orjson
from starlette.requests import Request

from gateway.api.common.budget import BodyBudget
from gateway.api.common.disconnects import DISCONNECT, watch_for_disconnect
from gateway.errors import InvalidRequest, TooLarge, quoted
from gateway.request_context import ClientLeft, Interrupted, checkpoint, current
from gateway.scheduler import Claim, Pool, Scheduler

T = TypeVar("T")

MAX_BODY_BYTES = 16 * 2**20
MAX_DEPTH = 64
# Limits on how many of each thing a JSON body may have, because parsing millions would hold the GIL
# and stall every stream. Each is counted by its punctuation, outside strings.
MAX_COUNTS = {
    "arrays and objects": (b"[{", 250_000),
    "keys": (b":", 250_000),
    "values": (b",", 2_000_000),
}
NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}:,')
DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
# The largest body to parse on the event loop. Up to this size, handing a body to a thread would
# cost as much as parsing it.
INLINE_BYTES = 2048
# If such a body still takes this long, as in a slow chat template, it starts again on a thread.
INLINE_S = 0.02
# Few bodies are handled at once, because tokenizing needs about 175 bytes of memory for each byte
# of text. Bodies over LONG_BYTES have their own threads, so they never hold up shorter ones.
LONG_BYTES = 256 * 1024
LONG_AT_ONCE, OTHERS_AT_ONCE = 2, 4


# Holds memory for a request body that has grown by so many bytes. Raises if there is none.
Reserve = Callable[[int], Awaitable[None]]


class NeedsStored(Exception):
    """Raised by a translation whose `body` refers to stored data, which only the loop can fetch.

    `fetch` is awaited, and then `body` is translated again.
    """

    def __init__(self, body: dict[str, Any], fetch: Callable[[Reserve], Awaitable[None]]) -> None:
        self.body, self.fetch = body, fetch


class BodyReader:
    """Parses and translates request bodies, on a thread if that could take long."""

    def __init__(self, budget: BodyBudget) -> None:
        self.budget, self._scheduler = budget, Scheduler()
        self._threads = ThreadPoolExecutor(LONG_AT_ONCE + OTHERS_AT_ONCE)
        self._long_threads = Pool("a thread to read its body", LONG_AT_ONCE)
        self._other_threads = Pool("a thread to read its body", OTHERS_AT_ONCE)

    async def read(self, request: Request, translate: Callable[[dict[str, Any]], T]) -> T:
        """Receive a request's body, parse it as a JSON object, and pass that to `translate`."""
        size = len(body := await self._receive(request))

        def parse_and_translate() -> T:
            content = _parse(body)
            body.clear()
            checkpoint()
            return translate(content)

        async def reserve(more: int) -> None:
            nonlocal size
            if (size := size + more) > MAX_BODY_BYTES:
                raise TooLarge(
                    "The body and the stored items that it refers to are over the limit of "
                    f"{MAX_BODY_BYTES // 2**20} MiB. Send a shorter conversation in input."
                )
            await self.budget.cover(size, size, watch_for_disconnect(request.scope))

        try:
            if size <= INLINE_BYTES and not _is_slow_to_translate(body, small := _parse(body)):
                with suppress(Interrupted):
                    return _run_briefly(translate, small)
            return await self._run_on_thread(request, size, parse_and_translate)
        except NeedsStored as needs:
            content, fetch = needs.body, needs.fetch
        await fetch(reserve)
        return await self._run_on_thread(request, size, partial(translate, content))

    async def _receive(self, request: Request) -> bytearray:
        _check_encoding(request.headers.get("content-encoding", "").lower())
        _check_size(announced := int(request.headers.get("content-length", 0)))
        body, client_left = bytearray(), request.scope[DISCONNECT].future
        await self.budget.cover(0, announced, client_left)
        async for part in request.stream():
            body += part
            _check_size(len(body))
            await self.budget.cover(len(body), max(len(body), announced), client_left)
        return body

    async def _run_on_thread(self, request: Request, size: int, work: Callable[[], T]) -> T:
        def run() -> T:
            checkpoint()
            result = work()
            checkpoint()
            return result

        context, client_left = current(), watch_for_disconnect(request.scope)
        threads = self._long_threads if size > LONG_BYTES else self._other_threads
        with Claim(self._scheduler) as claim:
            await claim.take({threads: 1}, client_left=client_left)
            context.on_checkpoint = partial(_raise_if_done, client_left)
            try:
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._threads, copy_context().run, run)
            finally:
                context.on_checkpoint = None


def _run_briefly(translate: Callable[[dict[str, Any]], T], content: dict[str, Any]) -> T:
    """Translate a body on the event loop. Raises `Interrupted` if that takes long."""
    context = current()
    context.on_checkpoint = partial(_raise_after, monotonic() + INLINE_S)
    try:
        return translate(content)
    finally:
        context.on_checkpoint = None


def _raise_after(deadline: float) -> None:
    if monotonic() > deadline:
        raise Interrupted


def _raise_if_done(disconnect: asyncio.Future[None]) -> None:
    if disconnect.done():
        raise ClientLeft


def _is_slow_to_translate(body: bytearray, content: dict[str, Any]) -> bool:
    """Whether a short body is slow to set up: it asks for many generations, or has an image."""
    lists = any(isinstance(content.get(name), list) for name in ("requests", "prompt", "input"))
    return lists or content.get("n") not in (None, 1) or b"base64" in body


def _check_encoding(encoding: str) -> None:
    if encoding not in ("", "identity"):
        raise InvalidRequest(
            f"Bodies must be uncompressed, and this one has Content-Encoding {quoted(encoding)}."
        )


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLarge(f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB. Send less.")


def check_json_limits(body: bytes | bytearray) -> None:
    """Refuse JSON that is nested too deeply or exceeds `MAX_COUNTS`, before it is parsed."""
    if len(body) <= LONG_BYTES and body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, NOT_STRUCTURE), np.uint8)
    structure = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    if DEPTH_CHANGE[structure].cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise InvalidRequest(f"The body's JSON is nested more than {MAX_DEPTH} deep.")
    for name, (starts, limit) in MAX_COUNTS.items():
        if sum(np.count_nonzero(structure == mark) for mark in starts) > limit:
            raise InvalidRequest(f"The body's JSON has more than {limit} {name}.")


def _parse(body: bytearray) -> dict[str, Any]:
    check_json_limits(body)
    try:
        content = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}.") from error
    if not isinstance(content, dict):
        raise InvalidRequest("The body must be a JSON object. GET /docs has an example of each.")
    return content
