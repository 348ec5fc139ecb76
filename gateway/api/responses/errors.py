"""Errors of the Responses API: OpenAI's error format, with two more codes that clients act on."""

from starlette.responses import Response

from gateway.api.common.encoding import EVENT_STREAM_HEADERS
from gateway.api.openai.errors import OpenAiEnvelope, OpenAiError
from gateway.errors import GatewayError, InvalidRequest, PromptTooLong


class PreviousResponseNotFound(InvalidRequest):
    """The request continues a response that is not stored."""


class StreamedOverflow(PromptTooLong):
    """A streamed request's prompt is too long. `events` is the error, as a stream to send.

    Codex recognises a full context only in a `response.failed` event, and not in an HTTP error.
    """

    def __init__(self, error: PromptTooLong, events: bytes) -> None:
        super().__init__(str(error), tokens=error.tokens, limit=error.limit)
        self.events = events


class ResponsesEnvelope(OpenAiEnvelope):
    """OpenAI's error format, with its codes for a full context and a missing previous response."""

    def body(self, error: GatewayError, text: str | None = None) -> OpenAiError:
        body = super().body(error, text)
        if isinstance(error, PromptTooLong):
            body["error"]["code"] = "context_length_exceeded"
        elif isinstance(error, PreviousResponseNotFound):
            body["error"]["code"] = "previous_response_not_found"
        return body

    def response(self, error: GatewayError, text: str | None = None) -> Response:
        if isinstance(error, StreamedOverflow):
            return Response(error.events, headers=EVENT_STREAM_HEADERS)
        return super().response(error, text)
