"""Anthropic's error envelope."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from gateway.api.common.errors import ERROR_KINDS, ErrorEnvelope
from gateway.errors import GatewayError, PromptTooLong, UnknownRoute

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


class AnthropicDetail(TypedDict):
    """An error's `message` for people, its Anthropic `type`, and the gateway's own `code`."""

    type: str
    message: str
    code: str
    generated_text: NotRequired[str]


class AnthropicError(TypedDict):
    """An error in Anthropic's format, as an HTTP body or as a stream's last event."""

    type: Literal["error"]
    error: AnthropicDetail


class AnthropicEnvelope(ErrorEnvelope):
    """The gateway's error codes in Anthropic's shape, with status 400 in place of 422."""

    body_type = AnthropicError
    invalid_request_status = 400

    def body(self, error: GatewayError, text: str | None = None) -> AnthropicError:
        status = 404 if isinstance(error, UnknownRoute) else self.status(error.code)
        message = _overflow_message(error) if isinstance(error, PromptTooLong) else str(error)
        error_type = ERROR_TYPES.get(status, "api_error")
        detail = AnthropicDetail(type=error_type, message=message, code=error.code)
        if text is not None and ERROR_KINDS[error.code].has_text:
            detail["generated_text"] = text
        return {"type": "error", "error": detail}


def _overflow_message(error: PromptTooLong) -> str:
    """A prompt-too-long error in Anthropic's wording, on which agents compact their history."""
    if not (error.tokens and error.limit):
        return str(error).removeprefix("The ")
    # Show a maximum that is below the prompt's length. vLLM reports its whole context as the limit,
    # and yet refuses a prompt that fills the context exactly.
    return (
        f"prompt is too long: {error.tokens} tokens > {min(error.limit, error.tokens - 1)} maximum"
    )
