"""Serializing JSON responses and server-sent events."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

import orjson
from starlette.responses import Response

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
# Stands for the text in the sample of an `EventTemplate`. It is random, so nothing else holds it.
PLACEHOLDER = secrets.token_hex()


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, media_type="application/json")


def json_list(items: Iterable[T]) -> list[T]:
    """Serialize a list now, as a JSON fragment to embed in a response. It is not a real list.

    Each item is serialized and freed alone. A long list in one call would hold the GIL, and stall
    every stream.
    """
    return cast(list[T], orjson.Fragment(b"[%b]" % b",".join(map(orjson.dumps, items))))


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
        self._pieces = sample.split(_one_line(PLACEHOLDER))

    def filled_with(self, text: str) -> bytes:
        return _one_line(text).join(self._pieces)


def _one_line(content: Any) -> bytes:
    data = orjson.dumps(content)
    if not data.isascii():
        for raw, escaped in LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data
