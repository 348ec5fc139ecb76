"""Translating Triton's errors into errors that are safe to show to a client.

Triton's own messages can hold file paths and stack traces, so they go only to the log.
"""

import logging
import re

from gateway.errors import (
    BackendError,
    BackendUnavailable,
    GatewayError,
    InvalidRequest,
    Overloaded,
    ReplicaLost,
)

log = logging.getLogger(__name__)

# Triton's errors have no codes, and wrapping models add prefixes, so each is recognised by a part
# of its text.
QUEUE_FULL = re.compile(r"maximum queue size", re.IGNORECASE)
TOO_LONG = re.compile(
    r"(?:exceeds maximum input length|longer than the maximum model length)(?: (?:\(|of )(\d+))?"
)
NOT_SERVING = re.compile(r"Request for unknown model|Server (?:is )?(?:not ready|stopping|exiting)")


def reported(message: str) -> GatewayError:
    """Translate an error message from Triton into the error to show the client."""
    log.warning("Triton reported an error: %r", message)
    if QUEUE_FULL.search(message):
        return Overloaded("Triton's queue is full. Try again shortly.")
    if too_long := TOO_LONG.search(message):
        limit = f" of {too_long[1]} tokens" if too_long[1] else ""
        return InvalidRequest(f"The prompt is over the engine's input limit{limit}. Shorten it.")
    if "GuidedDecoder is not setup" in message:
        return InvalidRequest(
            "Structured output is not supported by this model: guided decoding is off in Triton."
        )
    if NOT_SERVING.search(message):
        return BackendUnavailable("Triton is not serving the model now. Try again shortly.")
    return BackendError(
        "Triton reported an error. The gateway's log has the details, under this x-request-id."
    )


def malformed(error: Exception) -> GatewayError:
    """The error to show the client when a Triton response cannot be read."""
    log.warning("Triton sent a response that cannot be used: %s", error)
    return BackendError(f"Triton sent a response that cannot be used: {error}.")


def lost(details: str | None) -> GatewayError:
    """The error to show the client when an RPC breaks. `details` is gRPC's description."""
    log.warning("Lost the connection to Triton during a generation: %r", details)
    never_sent = "failed to connect" in (details or "")
    return (BackendUnavailable if never_sent else ReplicaLost)(
        "The connection to Triton was lost before the generation ended. Try again."
    )
