"""OpenAI's error envelope."""

from typing import NotRequired

from typing_extensions import TypedDict

from gateway.api.common.errors import ERROR_KINDS, ErrorEnvelope
from gateway.errors import GatewayError

ERROR_TYPES = {"validation": "invalid_request_error", "overloaded": "rate_limit_error"}


class OpenAiDetail(TypedDict):
    """An error's `message` for people, its OpenAI `type`, and its `code` for programs."""

    message: str
    type: str
    param: None
    code: str
    generated_text: NotRequired[str]


class OpenAiError(TypedDict):
    """An error, in the form that OpenAI's SDKs raise as an exception."""

    error: OpenAiDetail


class OpenAiEnvelope(ErrorEnvelope):
    """The gateway's error codes in OpenAI's shape, with status 400 in place of 422."""

    body_type = OpenAiError
    invalid_request_status = 400

    def body(self, error: GatewayError, text: str | None = None) -> OpenAiError:
        kind = ERROR_KINDS[error.code]
        error_type = ERROR_TYPES.get(kind.error_type, "server_error")
        detail = OpenAiDetail(message=str(error), type=error_type, param=None, code=error.code)
        if text is not None and kind.has_text:
            detail["generated_text"] = text
        return {"error": detail}
