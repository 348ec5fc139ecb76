"""Translating Triton's errors into errors that are safe to show to a client.

Triton's own messages can hold file paths and stack traces, so they go only to the log.
"""

import logging
import re

from gateway import request_context
from gateway.errors import (
    AdapterNotCached,
    AdapterRefused,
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
NOT_CACHED = re.compile(r"LoRA task \d+ not found in cache")
ADAPTER_REFUSED = re.compile(
    "same data type as base model|not enabled for this model|too few values|Invalid low_rank"
    "|Expected layerId"  # TensorRT-LLM's engine
    "|lora_path does not exist"  # The LLM API
    "|LoRA feature is not enabled|LoRA .* is not supported, we currently support"  # vLLM
)
# When vLLM's image processor fails, the message goes on to quote the whole prompt.
QUOTED_PROMPT = re.compile(r"(Failed to apply \w+) on data=.*", re.DOTALL)
# Patterns in the backend's errors that mean a request asked for something the deployment cannot do,
# each with the message to show the client.
REFUSALS = {
    # Triton's vLLM backend reports a sampling parameter that vLLM rejects as this unrelated error.
    "'NoneType' object has no attribute 'lora_name'": "vLLM rejected a sampling parameter. "
    "Triton's log says which.",
    r"Requested sample logprobs of \d+.* max allowed: (\d+)": "This model allows top_logprobs of "
    r"at most \1.",
    "GuidedDecoder is not setup": "Structured output is not supported by this model: guided "
    "decoding is off in Triton.",
    "gather_context_logits": "The prompt cannot be scored on this model: its engine was built "
    "without --gather_context_logits.",
    "gather_generation_logits": "Top log probabilities are not supported by this model: its engine "
    "was built without --gather_generation_logits.",
    "does not support 'embed' request": "This model generates text, and has no embeddings.",
    "does not support 'generate' request": "This model has only embeddings. Use /v1/embeddings.",
    "[Mm]atryoshka|Dimensions must be|only supports dimensions": "This model cannot shorten its "
    "embeddings to that size. Leave dimensions out.",
    r"image\(s\) may be provided": "The conversation has more images than vLLM's "
    "limit_mm_per_prompt.",
    "not a multimodal model|not available for text-only models": "The model on vLLM takes no "
    "images, although --max-images is set.",
    "exceeds the pre-allocated encoder cache": "An image takes more tokens than vLLM has room for. "
    "Scale it down.",
    r"Failed to apply \w+": "The model's image processor refused an image. It may be too small, or "
    "too long for its width.",
    "not yet supported with speculative decoding": "min_p is not supported by this model, because "
    "vLLM runs it with speculative decoding. Set min_p to 0.",
}
ENGINE_DEAD = re.compile("EngineCore encountered an issue|EngineDeadError|unhealthy vLLM engine")
NOT_SERVING = re.compile(r"Request for unknown model|Server (?:is )?(?:not ready|stopping|exiting)")


def reported(message: str) -> GatewayError:
    """Translate an error message from Triton into the error to show the client."""
    if NOT_CACHED.search(message):  # An adapter cache miss is routine, so it is not logged.
        return AdapterNotCached("The engine keeps evicting this adapter. Try again.")
    # Cut out any quoted prompt, so that it is neither logged nor matched as an error's text.
    message = QUOTED_PROMPT.sub(r"\1", message)
    # A too-long error outside any request comes from probing the context size, and is not logged.
    if request_context.current().id or not TOO_LONG.search(message):
        log.warning("Triton reported an error: %r", message)
    # Grammar errors are matched first, because they can quote client text that fits other patterns.
    if BAD_GRAMMAR.search(message):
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
    for pattern, refusal in REFUSALS.items():
        if found := re.search(pattern, message):
            return InvalidRequest(found.expand(refusal))
    if "no done tasks to evict" in message:
        return Overloaded("The engine's cache is full of adapters in use. Try again shortly.")
    if ADAPTER_REFUSED.search(message):
        return AdapterRefused(
            "The backend cannot use this adapter. The gateway's log has the backend's reason."
        )
    if NOT_SERVING.search(message):
        return BackendUnavailable("Triton is not serving the model now. Try again shortly.")
    return BackendError(
        "Triton reported an error. The gateway's log has the details, under this x-request-id."
    )


def malformed(error: Exception) -> GatewayError:
    """The error to show the client when a Triton response cannot be read."""
    log.warning("Triton sent a response that cannot be used: %s", str(error))
    return BackendError(f"Triton sent a response that cannot be used: {error}.")


def lost(details: str | None) -> GatewayError:
    """The error to show the client when an RPC breaks. `details` is gRPC's description."""
    log.warning("Lost the connection to Triton during a generation: %r", details)
    never_sent = "failed to connect" in (details or "")
    return (BackendUnavailable if never_sent else ReplicaLost)(
        "The connection to Triton was lost before the generation ended. Try again."
    )
