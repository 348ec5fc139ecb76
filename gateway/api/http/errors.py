"""The one table that turns an error into an HTTP reply, and the two envelopes that carry it."""

from typing import NamedTuple, NotRequired

from starlette.responses import Response
from typing_extensions import TypedDict

from gateway.api.http.encoding import json_response
from gateway.errors import GatewayError


class Kind(NamedTuple):
    status: int
    error_type: str
    headers: dict[str, str] | None = None

    @property
    def openai_status(self) -> int:
        return 400 if self.status == 422 else self.status


KINDS = {
    "invalid_request": Kind(422, "validation"),
    "too_large": Kind(413, "validation"),
    "unauthorized": Kind(401, "validation", {"www-authenticate": "Bearer"}),
    "unknown_model": Kind(404, "validation"),
    "overloaded": Kind(429, "overloaded", {"retry-after": "1"}),
    "stop_overrun": Kind(502, "generation", {"x-should-retry": "false"}),
    "guide_violation": Kind(502, "generation", {"x-should-retry": "false"}),
    "backend_error": Kind(502, "generation"),
    "backend_unavailable": Kind(503, "incomplete_generation"),
    "backend_timeout": Kind(504, "incomplete_generation"),
    "internal_error": Kind(500, "generation"),
}
# With the paths of an SDK whose base URL lacks /v1, so that it can show why it gets a 404.
OPENAI_PATHS = ("/v1/", "/chat/", "/completions", "/models")
OPENAI_TYPES = {"validation": "invalid_request_error", "overloaded": "rate_limit_error"}
# With these the text so far is whole, and of use.
KEEPS_TEXT = {"stop_overrun", "guide_violation"}


class Error(TypedDict):
    error: str
    error_type: str
    code: str
    generated_text: NotRequired[str]
    request: NotRequired[int]


class OpenAiDetail(TypedDict):
    message: str
    type: str
    param: None
    code: str
    generated_text: NotRequired[str]


class OpenAiError(TypedDict):
    error: OpenAiDetail


def error_body(error: GatewayError, text: str | None = None) -> Error:
    body = Error(error=str(error), error_type=KINDS[error.code].error_type, code=error.code)
    if text is not None and error.code in KEEPS_TEXT:
        body["generated_text"] = text
    return body


def openai_error_body(error: GatewayError, text: str | None = None) -> OpenAiError:
    kind = OPENAI_TYPES.get(KINDS[error.code].error_type, "server_error")
    detail = OpenAiDetail(message=str(error), type=kind, param=None, code=error.code)
    if text is not None and error.code in KEEPS_TEXT:
        detail["generated_text"] = text
    return {"error": detail}


def error_response(path: str, error: GatewayError, text: str | None = None) -> Response:
    """In the envelope of the route's wire format. `text` is what was generated before it."""
    kind = KINDS[error.code]
    if path.startswith(OPENAI_PATHS):
        return json_response(openai_error_body(error, text), kind.openai_status, kind.headers)
    return json_response(error_body(error, text), kind.status, kind.headers)
