"""Errors, by who is to blame. A `GatewayError`'s message is safe to show to a client."""

from typing import ClassVar


class SetupError(Exception):
    """The operator's mistake: a flag, file or model that the gateway cannot work with."""


class GatewayError(Exception):
    """Ends one request. Raised as it is, it is the gateway's own fault."""

    code: ClassVar[str] = "internal_error"


class InvalidRequest(GatewayError):
    code = "invalid_request"


class TooLarge(GatewayError):
    code = "too_large"


class Unauthorized(GatewayError):
    code = "unauthorized"


class UnknownModel(GatewayError):
    code = "unknown_model"


class Overloaded(GatewayError):
    code = "overloaded"


class GuideViolation(GatewayError):
    code = "guide_violation"


class BackendError(GatewayError):
    code = "backend_error"


class BackendUnavailable(GatewayError):
    code = "backend_unavailable"


class ReplicaLost(BackendUnavailable):
    """A replica had the request when it went away."""


class BackendTimeout(GatewayError):
    code = "backend_timeout"
