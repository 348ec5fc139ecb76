"""Serializing JSON responses and server-sent events."""

import secrets
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

T = TypeVar("T")

EVENT_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}
DONE = b"data: [DONE]\n\n"  # The end of a stream in OpenAI's APIs.
# Unicode line separators. JSON allows them unescaped, but a client that reads events with
# `splitlines` would cut an event there.
LINE_BREAKS = {c.encode(): f"\\u{ord(c):04x}".encode() for c in "\u0085\u2028\u2029"}
# Stands for a value that is serialized apart from what is around it. It is random, so nothing else
# holds it.
PLACEHOLDER = secrets.token_hex()
QUOTED_PLACEHOLDER = orjson.dumps(PLACEHOLDER)
PIECE_BYTES = 256 * 1024


class JsonList(NamedTuple):
    """The items of a long JSON list, which are made and serialized one at a time.

    All at once they would take much memory, and hold the GIL, which stalls every stream.
    """

    items: Iterable[Any]


def json_list(items: Iterable[T]) -> list[T]:
    """A `JsonList`, typed as the list that it stands for. It can be serialized only once."""
    return cast(list[T], JsonList(items))


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content, _as_list), status, headers, media_type="application/json")


class LongJsonResponse(Response):
    """A response that is sent in pieces, and lasts until the client has taken them.

    So a slow client's reply still counts against the body budget.
    """

    def __init__(self, pieces: list[bytes]) -> None:
        length = {"content-length": str(sum(map(len, pieces)))}
        super().__init__(headers=length, media_type="application/json")
        self._pieces = deque(pieces)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while len(self._pieces) > 1 or (self._pieces and len(self._pieces[0]) > PIECE_BYTES):
            piece = self._pieces.popleft()
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b"".join(self._pieces)})


def json_pieces(content: Any) -> list[bytes]:
    """Serialize a reply that may be very long, in pieces, so that no copy of the whole is made."""
    lists: list[JsonList] = []

    def placeholder_for(long_list: JsonList) -> str:
        lists.append(long_list)
        return PLACEHOLDER

    if len(around := orjson.dumps(content, placeholder_for).split(QUOTED_PLACEHOLDER)) == 1:
        return around
    pieces, buffer = [], bytearray(around[0])
    for long_list, after in zip(lists, around[1:], strict=True):
        buffer += b"["
        for position, item in enumerate(long_list.items):
            buffer += b"," * bool(position)
            for piece in json_pieces(item):
                buffer += piece
                if len(buffer) >= PIECE_BYTES:
                    pieces.append(bytes(buffer))
                    buffer.clear()
        buffer += b"]" + after
    return [*pieces, bytes(buffer)]


def event(content: Any) -> bytes:
    """One server-sent event, with `content` as its JSON data."""
    return b"data: %b\n\n" % _one_line(content)


def typed_event(content: Mapping[str, Any]) -> bytes:
    """A server-sent event whose `event:` line repeats the `type` of its data."""
    return b"event: %b\n%b" % (content["type"].encode(), event(content))


class EventTemplate:
    """A server-sent event that is rendered once, and then repeated with one string changed."""

    __slots__ = ("_pieces",)

    def __init__(self, sample: bytes) -> None:
        """`sample` is the event with `PLACEHOLDER` as that string."""
        self._pieces = sample.split(QUOTED_PLACEHOLDER)

    def filled_with(self, text: str) -> bytes:
        return _one_line(text).join(self._pieces)


def _as_list(long_list: JsonList) -> orjson.Fragment:
    return orjson.Fragment(b"".join(json_pieces(long_list)))


def _one_line(content: Any) -> bytes:
    data = orjson.dumps(content, _as_list)
    if not data.isascii():
        for raw, escaped in LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data
