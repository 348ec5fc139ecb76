"""The one table that turns an error into an HTTP reply."""

from typing import NamedTuple, NotRequired

from starlette.responses import Response
from typing_extensions import TypedDict

from gateway.api.encoding import json_response
from gateway.errors import GatewayError


class Kind(NamedTuple):
    status: int
    error_type: str
    headers: dict[str, str] | None = None


KINDS = {
    "invalid_request": Kind(422, "validation"),
    "too_large": Kind(413, "validation"),
    "unknown_model": Kind(404, "validation"),
    "overloaded": Kind(429, "overloaded", {"retry-after": "1"}),
    "stop_overrun": Kind(502, "generation", {"x-should-retry": "false"}),
    "guide_violation": Kind(502, "generation", {"x-should-retry": "false"}),
    "backend_error": Kind(502, "generation"),
    "backend_unavailable": Kind(503, "incomplete_generation"),
    "backend_timeout": Kind(504, "incomplete_generation"),
    "internal_error": Kind(500, "generation"),
}


class Error(TypedDict):
    error: str
    error_type: str
    code: str
    generated_text: NotRequired[str]
    request: NotRequired[int]


def error_body(error: GatewayError) -> Error:
    return {"error": str(error), "error_type": KINDS[error.code].error_type, "code": error.code}


def error_response(error: GatewayError, body: object = None) -> Response:
    kind = KINDS[error.code]
    return json_response(body or error_body(error), kind.status, kind.headers)
