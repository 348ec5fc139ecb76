"""One module for each kind of model, told apart by its inputs and never by its name."""

from typing import Any

from gateway.errors import SetupError
from gateway.triton.dialects.base import Dialect
from gateway.triton.dialects.engine import Engine
from gateway.triton.tensors import Signature


def dialect_for(config: Any) -> Dialect:
    signature = Signature(config)
    if Engine.recognises(signature):
        return Engine(signature, {k: v.string_value for k, v in config.parameters.items()})
    raise SetupError(
        f"Triton's model {config.name!r} has the inputs {', '.join(signature.inputs)}, but the "
        "gateway needs the TensorRT-LLM engine model, which takes input_ids and request_output_len."
    )
