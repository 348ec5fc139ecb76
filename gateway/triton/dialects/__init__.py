"""One dialect for each kind of Triton model, recognised by its input tensors and not its name."""

from typing import Any

from gateway.errors import InvalidRequest, SetupError
from gateway.tokenizer import Tokenizer
from gateway.triton.dialects.base import Dialect
from gateway.triton.dialects.engine import Engine
from gateway.triton.dialects.ensemble import Ensemble
from gateway.triton.dialects.llmapi import LlmApi
from gateway.triton.dialects.vllm import Vllm
from gateway.triton.tensors import Signature

DIALECTS: list[type[Dialect]] = [Engine, LlmApi, Ensemble, Vllm]


def dialect_for(config: Any, tokenizer: Tokenizer) -> Dialect:
    """The dialect for a Triton model config. Raises if the gateway cannot serve that model."""
    signature = Signature(config)
    for dialect in DIALECTS:
        if dialect.identified_by <= signature.inputs.keys():
            try:
                return dialect(signature, tokenizer)
            except InvalidRequest as error:
                raise SetupError(
                    f"Triton's model {config.name!r} cannot be served. {error}"
                ) from error
    known = ", ".join(f"{d.name} ({' and '.join(sorted(d.identified_by))})" for d in DIALECTS)
    raise SetupError(
        f"Triton's model {config.name!r} has the inputs {', '.join(signature.inputs)}, which fit "
        f"none of the dialects that the gateway knows: {known}."
    )
