"""The gateway's errors. A `GatewayError`'s message is always safe to show to a client."""

from typing import ClassVar


class SetupError(Exception):
    """A flag, file or model that the gateway cannot work with. It is shown to the operator."""


class GatewayError(Exception):
    """The base class of errors that end one request. `code` is the name that clients see."""

    code: ClassVar[str] = "internal_error"


class InternalError(GatewayError):
    """A bug in the gateway. Its details go to the log and never to the client."""

    def __init__(self) -> None:
        super().__init__("The gateway had an internal error. Its log has the cause.")


class InvalidRequest(GatewayError):
    """The request is malformed, or asks for something that the model cannot do."""

    code = "invalid_request"


class Unsupported(InvalidRequest):
    """The model's backend cannot do something that the request asks for.

    `subject` starts the message. If it is the name of an ability, the API that took the request
    replaces it with the field that the caller sent.
    """

    def __init__(self, subject: str, problem: str) -> None:
        super().__init__(f"{subject} {problem}")
        self.subject, self.problem = subject, problem


class PromptTooLong(InvalidRequest):
    """The prompt does not fit in the model's context. Agents compact their history on this error.

    `tokens` is the prompt's length and `limit` the longest that would fit, where they are known.
    """

    def __init__(self, message: str, *, tokens: int | None = None, limit: int | None) -> None:
        super().__init__(message)
        self.tokens, self.limit = tokens, limit


class UnknownRoute(InvalidRequest):
    """The request's path is not served."""


class TooLarge(GatewayError):
    """The request body, or its unstreamed reply, is over the size limit."""

    code = "too_large"


class Unauthorized(GatewayError):
    """The request has no valid API key."""

    code = "unauthorized"


class UnknownModel(GatewayError):
    """The request names a model that this gateway does not serve."""

    code = "unknown_model"


class NotFound(GatewayError):
    """The request names a stored response that the gateway does not have for its key."""

    code = "not_found"


class Overloaded(GatewayError):
    """The gateway or Triton is at capacity, or the client reads its stream too slowly."""

    code = "overloaded"


class RateLimited(GatewayError):
    """The request's API key is at one of its own limits."""

    code = "rate_limited"

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class GuideViolation(GatewayError):
    """The model's finished output does not fit the grammar that the request asked for."""

    code = "guide_violation"


class BackendError(GatewayError):
    """Triton reported an error, or sent a response that cannot be read."""

    code = "backend_error"


class BackendUnavailable(GatewayError):
    """No replica can serve the request now."""

    code = "backend_unavailable"


class ReplicaLost(BackendUnavailable):
    """The connection to a replica broke after the request had been sent to it."""


class EngineDead(BackendUnavailable):
    """A replica's inference engine has crashed, although its Triton may still report ready."""


class AdapterNotCached(BackendUnavailable):
    """The engine was sent a LoRA adapter's id, and does not have its weights."""


class AdapterRefused(BackendUnavailable):
    """A replica cannot use a LoRA adapter, although another replica may be able to."""


class BackendTimeout(GatewayError):
    """Triton sent nothing for `--token-timeout` seconds."""

    code = "backend_timeout"


def quoted(value: object) -> str:
    """A caller's value as it should appear in an error message, shortened if it is long text."""
    return repr(f"{value[:40]}…" if isinstance(value, str) and len(value) > 40 else value)


def first_line(error: BaseException) -> str:
    """The first line of a library's error, for use inside a sentence of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".: ") or type(error).__name__
