"""JSON and server-sent events, as bytes."""

from collections.abc import Mapping
from typing import Any

import orjson
from starlette.responses import Response

# Legal in JSON, but clients that use `splitlines` would break an event at them.
LINE_BREAKS = {c.encode(): f"\\u{ord(c):04x}".encode() for c in "\u0085\u2028\u2029"}


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, media_type="application/json")


def event(content: Any) -> bytes:
    data = orjson.dumps(content)
    if not data.isascii():
        for raw, escaped in LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return b"data: %b\n\n" % data
