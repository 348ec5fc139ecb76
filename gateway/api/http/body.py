"""Reading a JSON request body within limits, without blocking the running streams."""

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
# The limit on arrays and objects. Parsing millions would hold the GIL for seconds, and so stall
# every stream.
MAX_CONTAINERS = 250_000
NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
# A body up to this size is handled on the event loop, since a thread would cost as much.
INLINE_BYTES = 2048
# Tokenizing needs about 175 bytes of memory for each byte of text, so only a few bodies over this
# size are handled at once.
LONG_BYTES = 256 * 1024
LONG_AT_ONCE = 2


class BodyReader:
    """Parses and translates request bodies, on a thread if that could take long."""

    def __init__(self) -> None:
        self._long_slots = asyncio.Semaphore(LONG_AT_ONCE)

    async def read(self, request: Request, translate: Callable[[dict[str, Any]], T]) -> T:
        """Receive the body, parse it as a JSON object, and return `translate` of that object."""
        body = await _receive(request)

        def work() -> T:
            return translate(_parse(body))

        if len(body) <= INLINE_BYTES and not _asks_for_many(content := _parse(body)):
            return translate(content)
        if len(body) <= LONG_BYTES:
            return await asyncio.to_thread(work)
        async with self._long_slots:
            return await asyncio.to_thread(work)


def _asks_for_many(content: dict[str, Any]) -> bool:
    """Whether a body asks for several generations, which is slow to set up even if it is short."""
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


def check_json_limits(body: bytes) -> None:
    """Refuse JSON that is nested too deeply or has too many containers, before it is parsed."""
    depth, containers = _depth_and_containers(body)
    if depth > MAX_DEPTH:
        raise InvalidRequest(f"The body's JSON is nested more than {MAX_DEPTH} deep.")
    if containers > MAX_CONTAINERS:
        raise InvalidRequest(f"The body's JSON has more than {MAX_CONTAINERS} arrays and objects.")


def _parse(body: bytes) -> dict[str, Any]:
    check_json_limits(body)
    try:
        content = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}.") from error
    if not isinstance(content, dict):
        raise InvalidRequest("The body must be a JSON object. GET /docs has an example of each.")
    return content


def _depth_and_containers(body: bytes) -> tuple[int, int]:
    """The JSON's nesting depth and its number of arrays and objects, found without parsing it."""
    if (openings := body.count(b"[") + body.count(b"{")) <= MAX_DEPTH:
        # The number of opening brackets bounds both results, and is within both limits.
        return openings, openings
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, NOT_STRUCTURE), np.uint8)
    changes = DEPTH_CHANGE[marks[~np.logical_xor.accumulate(marks == ord('"'))]]
    return int(changes.cumsum(dtype=np.int32).max(initial=0)), int((changes > 0).sum())
