"""Triton's errors, as a client may see them. Their own text can hold paths and stack traces."""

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

# These errors have no code, and wrappers add prefixes, so they are told by a part of their text.
QUEUE_FULL = re.compile(r"maximum queue size", re.IGNORECASE)
TOO_LONG = re.compile(
    r"(?:exceeds maximum input length|longer than the maximum model length)(?: (?:\(|of )(\d+))?"
)
NOT_SERVING = re.compile(r"Request for unknown model|Server (?:is )?(?:not ready|stopping|exiting)")


def reported(message: str) -> GatewayError:
    log.warning("Triton reported an error: %r", message)
    if QUEUE_FULL.search(message):
        return Overloaded("Triton's queue is full. Try again shortly.")
    if too_long := TOO_LONG.search(message):
        limit = f" of {too_long[1]} tokens" if too_long[1] else ""
        return InvalidRequest(f"The prompt is over the engine's input limit{limit}. Shorten it.")
    if "GuidedDecoder is not setup" in message:
        return InvalidRequest("This model cannot take a grammar: its guided decoding is off.")
    if NOT_SERVING.search(message):
        return BackendUnavailable("Triton is not serving the model now. Try again shortly.")
    return BackendError("Triton reported an error. The gateway's log has it, by x-request-id.")


def malformed(fault: Exception) -> GatewayError:
    log.warning("Triton sent a response that cannot be used: %s", fault)
    return BackendError(f"Triton sent a response that cannot be used: {fault}.")


def lost(details: str | None) -> GatewayError:
    log.warning("Lost Triton in mid-generation: %r", details)
    never_sent = "failed to connect" in (details or "")
    return (BackendUnavailable if never_sent else ReplicaLost)(
        "Triton went away before the generation ended. Try again."
    )
