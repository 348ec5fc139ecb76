"""The protocol's error codes, and which exception gets which."""

import traceback

import triton_python_backend_utils as pb_utils
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.exceptions import EngineDeadError

# From vLLM 0.30 on, VLLMValidationError is no longer a subclass of ValueError.
VALIDATION_ERRORS = (ValueError, VLLMValidationError)


class Refusal(Exception):
    """An error that has one of the protocol's codes."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def protocol_error(error: Exception, model_path: str) -> dict[str, str]:
    """An exception as the protocol's error. Its message may reach a client, so it has no path."""
    if isinstance(error, Refusal):
        return {"code": error.code, "message": str(error)}
    if isinstance(error, EngineDeadError):
        return {"code": "engine_dead", "message": "vLLM's engine has died."}
    if isinstance(error, VALIDATION_ERRORS):
        return {"code": "invalid_request", "message": str(error).replace(model_path, "…")}
    pb_utils.Logger.log_error("".join(traceback.format_exception(error)))
    return {"code": "internal_error", "message": type(error).__name__}
