"""The HTTP status of each error code, and the JSON body that carries an error to the client."""

from typing import Any, ClassVar, NamedTuple, NotRequired

from starlette.responses import Response
from typing_extensions import TypedDict

from gateway.api.common.encoding import json_response
from gateway.errors import GatewayError, RateLimited


class ErrorKind(NamedTuple):
    """An error code's HTTP status and headers, and its `error_type`, which is TGI's error class."""

    status: int
    error_type: str
    headers: dict[str, str] | None = None
    has_text: bool = False  # Whether the JSON error body includes the text generated so far.


ERROR_KINDS = {
    "invalid_request": ErrorKind(422, "validation"),
    "too_large": ErrorKind(413, "validation"),
    "unauthorized": ErrorKind(401, "validation", {"www-authenticate": "Bearer"}),
    "unknown_model": ErrorKind(404, "validation"),
    "not_found": ErrorKind(404, "validation"),
    "overloaded": ErrorKind(429, "overloaded", {"retry-after": "1"}),
    "rate_limited": ErrorKind(429, "overloaded"),
    "stop_overrun": ErrorKind(502, "generation", {"x-should-retry": "false"}, has_text=True),
    "guide_violation": ErrorKind(502, "generation", {"x-should-retry": "false"}, has_text=True),
    "backend_error": ErrorKind(502, "generation"),
    "backend_unavailable": ErrorKind(503, "incomplete_generation"),
    "backend_timeout": ErrorKind(504, "incomplete_generation"),
    "internal_error": ErrorKind(500, "generation"),
}


class Error(TypedDict):
    """An error in TGI's format: `error` is the message for people, and `code` is for programs."""

    error: str
    error_type: str
    code: str
    generated_text: NotRequired[str]
    request: NotRequired[int]


class ErrorEnvelope:
    """The JSON format of an API's errors. This one is TGI's, and other APIs subclass it."""

    body_type: ClassVar[Any] = Error
    invalid_request_status: ClassVar[int] = ERROR_KINDS["invalid_request"].status

    def status(self, code: str) -> int:
        is_invalid = code == "invalid_request"
        return self.invalid_request_status if is_invalid else ERROR_KINDS[code].status

    def body(self, error: GatewayError, text: str | None = None) -> Any:
        """An error's JSON body. `text` is the output that had been generated before the error."""
        kind = ERROR_KINDS[error.code]
        body = Error(error=str(error), error_type=kind.error_type, code=error.code)
        if text is not None and kind.has_text:
            body["generated_text"] = text
        return body

    def response(self, error: GatewayError, text: str | None = None) -> Response:
        headers = ERROR_KINDS[error.code].headers
        if isinstance(error, RateLimited):
            headers = {"retry-after": str(error.retry_after_s)}
        return json_response(self.body(error, text), self.status(error.code), headers)


DEFAULT_ENVELOPE = ErrorEnvelope()
