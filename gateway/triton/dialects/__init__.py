"""One dialect for each kind of Triton model, recognised by its input tensors and not its name."""

from typing import Any

from gateway.config.settings import BackendSettings
from gateway.errors import InvalidRequest, SetupError
from gateway.tokenizer import Tokenizer
from gateway.triton.dialects.base import Dialect
from gateway.triton.dialects.engine import Engine
from gateway.triton.dialects.ensemble import Ensemble
from gateway.triton.dialects.llmapi import LlmApi
from gateway.triton.dialects.tokens import Tokens
from gateway.triton.dialects.vllm import Vllm
from gateway.triton.tensors import Signature, is_filled_in

DIALECTS: list[type[Dialect]] = [Tokens, Engine, LlmApi, Ensemble, Vllm]
PREPROCESSING = "preprocessing"


def kind_of(config: Any) -> type[Dialect] | None:
    """The dialect class that fits the inputs in a model's Triton config, or None if none does."""
    inputs = {tensor.name for tensor in config.input}
    return next((dialect for dialect in DIALECTS if dialect.identified_by <= inputs), None)


def wrapped_models(config: Any) -> list[str]:
    """The names of the Triton models to which an ensemble or BLS model passes its requests."""
    if kind_of(config) is not Ensemble:
        return []
    if steps := config.ensemble_scheduling.step:
        return [step.model_name for step in steps]
    name = Signature(config).parameters.get("tensorrt_llm_model_name", "")
    return [name if is_filled_in(name) else "tensorrt_llm"]


def related_models(config: Any) -> list[str]:
    """The Triton models to read with this one: those that it wraps, and NVIDIA's `preprocessing`.

    The engine model seldom names a tokenizer, but the preprocessing model does.
    """
    wrapped = wrapped_models(config)
    is_bls = wrapped and not config.ensemble_scheduling.step
    return [*wrapped, PREPROCESSING] if is_bls or is_engine(config) else wrapped


def is_engine(config: Any) -> bool:
    return kind_of(config) is Engine


def dialect_for(signature: Signature, tokenizer: Tokenizer, settings: BackendSettings) -> Dialect:
    """The dialect of a Triton model. Raises if the gateway cannot serve that model."""
    for dialect in DIALECTS:
        if dialect.identified_by <= signature.inputs.keys():
            try:
                return dialect(signature, tokenizer, settings)
            except InvalidRequest as error:
                raise SetupError(
                    f"Triton's model {signature.model!r} cannot be served. {error}"
                ) from error
    known = ", ".join(f"{d.name} ({' and '.join(sorted(d.identified_by))})" for d in DIALECTS)
    raise SetupError(
        f"Triton's model {signature.model!r} has the inputs {', '.join(signature.inputs)}, "
        f"which fit none of the dialects that the gateway knows: {known}."
    )
