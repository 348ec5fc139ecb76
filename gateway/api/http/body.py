"""Reading a JSON body within limits, without holding up the streams that are running."""

import asyncio
import codecs
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import orjson
from starlette.requests import Request

from gateway.errors import InvalidRequest, TooLarge

T = TypeVar("T")

MAX_BODY_BYTES = 16 * 2**20
MAX_DEPTH = 64
# Building millions of them would hold the GIL, and so every stream, for seconds.
MAX_CONTAINERS = 250_000
NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
# Up to here, tokenizing costs about what a hop to a thread does.
INLINE_BYTES = 2048
# Tokenizing takes some 175 bytes of memory for each byte of text, so long bodies take turns.
LONG_BYTES = 256 * 1024
LONG_AT_ONCE = 2


class BodyReader:
    def __init__(self) -> None:
        self._long_turns = asyncio.Semaphore(LONG_AT_ONCE)

    async def read(self, request: Request, interpret: Callable[[dict[str, Any]], T]) -> T:
        """`interpret` gets the body's object, on a thread unless the body is short."""
        body = await _receive(request)

        def work() -> T:
            return interpret(_parse(body))

        if len(body) <= INLINE_BYTES and not _asks_for_many(content := _parse(body)):
            return interpret(content)
        if len(body) <= LONG_BYTES:
            return await asyncio.to_thread(work)
        async with self._long_turns:
            return await asyncio.to_thread(work)


def _asks_for_many(content: dict[str, Any]) -> bool:
    """A few bytes can ask for hundreds of generations, each with stops to tokenize."""
    lists = isinstance(content.get("requests"), list) or isinstance(content.get("prompt"), list)
    return lists or content.get("n") not in (None, 1)


async def _receive(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    parts, size = [], 0
    async for part in request.stream():
        parts.append(part)
        _check_size(size := size + len(part))
    return b"".join(parts)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLarge(f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB. Send less.")


def check_shape(body: bytes) -> None:
    depth, containers = _shape(body)
    if depth > MAX_DEPTH:
        raise InvalidRequest(f"The body's JSON is nested more than {MAX_DEPTH} deep.")
    if containers > MAX_CONTAINERS:
        raise InvalidRequest(f"The body's JSON has more than {MAX_CONTAINERS} arrays and objects.")


def _parse(body: bytes) -> dict[str, Any]:
    check_shape(body)
    try:
        content = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}.") from error
    if not isinstance(content, dict):
        raise InvalidRequest('The body must be a JSON object, such as {"inputs": "Hello"}.')
    return content


def _shape(body: bytes) -> tuple[int, int]:
    """The depth and the count of arrays and objects, from the bytes, before any is built."""
    if (openings := body.count(b"[") + body.count(b"{")) <= MAX_DEPTH:
        return openings, openings  # Upper bounds, which is all that a usual body needs.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, NOT_STRUCTURE), np.uint8)
    changes = DEPTH_CHANGE[marks[~np.logical_xor.accumulate(marks == ord('"'))]]
    return int(changes.cumsum(dtype=np.int32).max(initial=0)), int((changes > 0).sum())
