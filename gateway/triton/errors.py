"""Translating Triton's errors into errors that are safe to show to a client.

Triton's own messages can hold file paths and stack traces, so they go only to the log.
"""

import logging
import re

from gateway.errors import (
    BackendError,
    BackendUnavailable,
    EngineDead,
    GatewayError,
    InvalidRequest,
    Overloaded,
    PromptTooLong,
    ReplicaLost,
)

log = logging.getLogger(__name__)

# Triton's errors have no codes, and wrapping models add prefixes, so each is recognised by a part
# of its text.
QUEUE_FULL = re.compile(r"maximum queue size", re.IGNORECASE)
TOO_LONG = re.compile(
    "(?:exceeds maximum input length"  # TensorRT-LLM's engine
    "|should not exceed max_(?:num_tokens|input_len|seq_len)"  # The LLM API
    "|longer than the maximum model length|maximum context length is"  # vLLM
    r")(?: (?:\(|of )?(\d+))?"
)
# vLLM's refusals of one request's grammar. On TensorRT-LLM a bad grammar fails every request.
BAD_GRAMMAR = re.compile(
    "Grammar error|Invalid (?:JSON )?grammar specification|not supported by xgrammar"
    "|Failed to (?:transform (?:regex|json schema|choices)|convert the grammar)"
)
# Triton's vLLM backend reports a sampling parameter that vLLM rejects as this unrelated error.
BAD_SAMPLING = "'NoneType' object has no attribute 'lora_name'"
TOO_MANY_LOGPROBS = re.compile(r"Requested sample logprobs of \d+.* max allowed: (\d+)")
ENGINE_DEAD = re.compile("EngineCore encountered an issue|EngineDeadError|unhealthy vLLM engine")
NOT_SERVING = re.compile(r"Request for unknown model|Server (?:is )?(?:not ready|stopping|exiting)")


def reported(message: str) -> GatewayError:
    """Translate an error message from Triton into the error to show the client."""
    log.warning("Triton reported an error: %r", message)
    if BAD_GRAMMAR.search(message):  # First, since its message can quote the caller's own text.
        return InvalidRequest(
            "The backend cannot compile this request's schema, regex or grammar. Simplify it; the "
            "gateway's log has the backend's reason, under this x-request-id."
        )
    if QUEUE_FULL.search(message):
        return Overloaded("Triton's queue is full. Try again shortly.")
    if too_long := TOO_LONG.search(message):
        limit = int(too_long[1]) if too_long[1] else None
        size = f", whose limit is {limit} tokens" if limit else ""
        return PromptTooLong(
            f"The prompt is too long for the engine{size}. Shorten it.", limit=limit
        )
    if ENGINE_DEAD.search(message):
        return EngineDead("The inference engine behind Triton has crashed. Try again shortly.")
    if BAD_SAMPLING in message:
        return InvalidRequest("vLLM rejected a sampling parameter. Triton's log says which.")
    if too_many := TOO_MANY_LOGPROBS.search(message):
        return InvalidRequest(f"This model allows top_logprobs of at most {too_many[1]}.")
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
