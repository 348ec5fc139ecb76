"""Loading a model's LoRA adapters at startup, and refusing any that does not fit the model."""

import hashlib
from pathlib import Path
from typing import Any

from gateway.config.value_types import Lora
from gateway.errors import SetupError
from gateway.lora.modules import Module
from gateway.lora.weights import Weights, read_weights
from gateway.request import Adapter
from gateway.tokenizer.files import count
from gateway.tokenizer.model_config import model_config
from gateway.triton.engine_build import EngineBuild


def load_adapter(lora: Lora, model_folder: Path, build: EngineBuild) -> Adapter:
    """Read a LoRA adapter, and check that it fits the model and the TensorRT-LLM engine.

    If its folder is not on this machine, only a backend that loads adapters itself can use it.
    """
    folder = Path(lora.folder).expanduser() if lora.folder else None
    if not (folder and folder.exists()):
        digest = hashlib.sha256(repr(tuple(lora)).encode()).digest()
        return Adapter(lora.name, lora.folder, int.from_bytes(digest[:8]) >> 1, is_local=False)
    try:
        weights = read_weights(folder)
        _check_fits_model(weights, model_config(model_folder))
        _check_fits_engine(weights, build)
    except SetupError as error:
        problem = str(error).rstrip(".")
        raise SetupError(
            f"The adapter {lora.name} in {folder} cannot be used: {problem}."
        ) from error
    return Adapter(lora.name, str(folder.absolute()), weights.task_id(), is_local=True)


def _check_fits_model(weights: Weights, config: dict[str, Any]) -> None:
    hidden, inner, heads, layers = (
        count(config, name)
        for name in ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    )
    head_size = count(config, "head_dim") or (hidden and heads and hidden // heads)
    kv_heads = count(config, "num_key_value_heads")
    kv = head_size and kv_heads and head_size * kv_heads
    # The input and output size of each linear module, or None where config.json does not give it.
    expected: dict[int, tuple[int | None, int | None]] = {
        Module.attn_k: (hidden, kv),
        Module.attn_v: (hidden, kv),
        Module.attn_dense: (None, hidden),
        Module.mlp_h_to_4h: (hidden, inner),
        Module.mlp_gate: (hidden, inner),
        Module.mlp_4h_to_h: (inner, hidden),
    }
    for module, *sizes in sorted(weights.shapes):
        for size, wanted in zip(sizes, expected.get(module, (hidden, None)), strict=True):
            if wanted and size != wanted:
                raise SetupError(
                    f"it is for another model: its {Module(module).name} has a size of {size}, and "
                    f"this model's has {wanted}"
                )
    if layers and (last := max(row.layer for row in weights.rows)) >= layers:
        raise SetupError(f"it adapts layer {last}, and the model has only {layers} layers")


def _check_fits_engine(weights: Weights, build: EngineBuild) -> None:
    if build.lacks_lora_plugin:
        raise SetupError("the engine was built without --lora_plugin")
    rank = max(row.rank for row in weights.rows)
    if build.max_lora_rank and rank > build.max_lora_rank:
        raise SetupError(
            f"its rank is {rank}, and the engine was built with --max_lora_rank "
            f"{build.max_lora_rank}"
        )
    used = {Module(row.module).name for row in weights.rows}
    if build.lora_modules and (missing := used.difference(build.lora_modules)):
        raise SetupError(f"the engine was built without {min(missing)} in --lora_target_modules")
