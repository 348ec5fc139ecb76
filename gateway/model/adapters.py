"""Loading a model's LoRA adapters, and refusing at start one that does not fit the model."""

import hashlib
from pathlib import Path
from typing import Any

from gateway.errors import SetupError
from gateway.lora.modules import Module
from gateway.lora.weights import Weights, read_weights
from gateway.request import Adapter
from gateway.settings import Lora
from gateway.tokenizer.files import read_json_if_present, section
from gateway.triton.engine_build import EngineBuild


def load_adapter(lora: Lora, model_folder: Path, build: EngineBuild) -> Adapter:
    """Check an adapter's folder. One that is not here serves only backends that load their own."""
    folder = Path(lora.folder).expanduser() if lora.folder else None
    if not (folder and folder.exists()):
        digest = hashlib.sha256(repr(tuple(lora)).encode()).digest()
        return Adapter(lora.name, lora.folder, int.from_bytes(digest[:8]) >> 1, is_local=False)
    try:
        weights = read_weights(folder)
        config = read_json_if_present(model_folder / "config.json")
        _check_fits_model(weights, config | section(config, "text_config"))
        _check_fits_engine(weights, build)
    except SetupError as error:
        raise SetupError(
            f"The adapter {lora.name} in {folder} cannot be used: {str(error).rstrip('.')}. "
            "(For vLLM, which loads adapters itself, give --lora the name alone.)"
        ) from error
    return Adapter(lora.name, str(folder.absolute()), weights.task_id(), is_local=True)


def _check_fits_model(weights: Weights, config: dict[str, Any]) -> None:
    hidden_size, layers = config.get("hidden_size"), config.get("num_hidden_layers")
    if hidden_size and (others := weights.hidden_sizes - {hidden_size}):
        raise SetupError(
            f"it is for a hidden size of {min(others)}, and the model's is {hidden_size}"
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
    used = {module.name for module in Module if any(row.module == module for row in weights.rows)}
    if build.lora_modules and (missing := used.difference(build.lora_modules)):
        raise SetupError(f"the engine was built without {min(missing)} in --lora_target_modules")
