"""Reading a LoRA adapter's weights, from a PEFT folder or from the files of NVIDIA's converter."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (This import adds bfloat16, common in LoRA adapters, to numpy.)
import numpy as np
from numpy.typing import DTypeLike, NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from gateway.errors import SetupError, first_line
from gateway.lora import modules
from gateway.tokenizer.files import read_json

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NVIDIA_CONFIG, NVIDIA_WEIGHTS = "model.lora_config.npy", "model.lora_weights.npy"
FILES = (PEFT_CONFIG, PEFT_WEIGHTS, NVIDIA_CONFIG, NVIDIA_WEIGHTS)
# The options of adapter_config.json that are known to leave an adapter a plain LoRA on an unchanged
# base model. Any other option is refused if it is set, because PEFT keeps adding variants.
PLAIN_OPTIONS = {
    # PEFT options that only describe the adapter or its training.
    *("auto_mapping", "base_model_name_or_path", "peft_type", "peft_version", "revision"),
    *("inference_mode", "lora_dropout", "runtime_config", "task_type"),
    # PEFT options whose effect shows in the saved tensors, which are checked directly.
    *("r", "rank_pattern", "bias", "lora_bias", "fan_in_fan_out", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("megatron_config", "megatron_core"),
    # PEFT options that this module reads, to scale the weights or to refuse the adapter.
    *("lora_alpha", "use_rslora", "init_lora_weights"),
    # PEFT options that have no effect unless init_lora_weights or use_qalora turns them on.
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    "qalora_group_size",
}
# The values of PEFT's init_lora_weights that leave the base weights alone. Others, such as PiSSA,
# subtract the adapter's initial value from them, so the adapter is wrong on the original model.
PLAIN_INITIALIZATIONS = {"true", "false", "gaussian", "eva", "mica", "nora", "orthogonal"}


class Row(NamedTuple):
    """The LoRA weights of one linear module in one layer.

    `values` gives the matrix A and then the scaled B, each flattened. They are computed on demand,
    because all rows in 32 bits would take twice the memory of their file.
    """

    module: int
    layer: int
    rank: int
    size: int
    values: Callable[[], NDArray[Any]]


@dataclass(frozen=True)
class Weights:
    """A LoRA adapter's weights, with one row for each linear module that it changes in each layer.

    `shapes` holds (module, input size, output size), and is empty for NVIDIA's converted files.
    """

    rows: list[Row]
    shapes: set[tuple[int, int, int]] = field(default_factory=set)

    def task_id(self) -> int:
        """The adapter's id in TensorRT-LLM's LoRA cache, which is a hash of the weights.

        All workers thus agree on the id, and changed weights get a new one.
        """
        digest = hashlib.sha256(self.config_tensor().tobytes())
        for row in self.rows:
            digest.update(row.values().tobytes())
        return int.from_bytes(digest.digest()[:8]) >> 1

    def config_tensor(self) -> NDArray[np.int32]:
        return np.array([row[:3] for row in self.rows], np.int32)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weights' tensor, in which each row is padded to the longest."""
        return len(self.rows), max(row.size for row in self.rows)

    def padded_rows(self, dtype: DTypeLike) -> Iterator[NDArray[Any]]:
        width = self.shape[1]
        return (np.pad(row.values().astype(dtype), (0, width - row.size)) for row in self.rows)


def read_weights(folder: Path) -> Weights:
    """Read a LoRA adapter's folder. Raises `SetupError` if TensorRT-LLM cannot apply it exactly."""
    try:
        if (folder / NVIDIA_WEIGHTS).exists():
            weights = _read_converted(folder)
        elif (folder / PEFT_WEIGHTS).exists():
            weights = _read_peft(folder)
        else:
            raise SetupError(
                f"it has neither {PEFT_WEIGHTS} nor {NVIDIA_WEIGHTS}; .bin is not read"
            )
    except (OSError, ValueError, EOFError, SafetensorError) as error:
        raise SetupError(f"its files cannot be read ({first_line(error)})") from error
    if not weights.rows:
        raise SetupError("it has no weights")
    places = {(row.module, row.layer) for row in weights.rows}
    if len(places) < len(weights.rows) or not all(
        row.module in list(modules.Module) and row.layer >= 0 and row.rank >= 1
        for row in weights.rows
    ):
        raise SetupError("it adapts a module twice, or has an invalid module, layer or rank")
    if not all(np.abs(row.values()).max() <= np.finfo(np.float16).max for row in weights.rows):
        raise SetupError("it has a weight that is not a number, or is too large for 16 bits")
    return weights


def _read_converted(folder: Path) -> Weights:
    config, values = (np.load(folder / name) for name in (NVIDIA_CONFIG, NVIDIA_WEIGHTS))
    # A .npy file has no bfloat16 type, so such weights are saved as raw bytes or 16-bit integers.
    if values.dtype.kind in "Vui" and values.itemsize == 2:
        values = values.view("bfloat16")
    if values.ndim != 3 or config.shape not in [(1, values.shape[1], size) for size in (3, 4)]:
        raise SetupError(
            f"{NVIDIA_CONFIG} must be [1, rows, 3 or 4], and the weights [1, rows, width]"
        )
    # NVIDIA's newer converters add a fourth config column, marking DoRA. Triton takes only three.
    if config[0, :, 3:].any():
        raise SetupError("it uses DoRA, which the gateway cannot send")
    rows = zip(config[0, :, :3].astype(int).tolist(), values[0], strict=True)
    return Weights([Row(module, layer, rank, r.size, r.ravel) for (module, layer, rank), r in rows])


def _read_peft(folder: Path) -> Weights:
    config, tensors = read_json(folder / PEFT_CONFIG), load_file(folder / PEFT_WEIGHTS)
    _check_peft_config(config)
    weights = Weights([])
    for path in sorted({name.rpartition(".lora_")[0] or name for name in tensors}):
        a, b = (tensors.pop(f"{path}.lora_{matrix}.weight", None) for matrix in "AB")
        if a is None or b is None or not (place := modules.locate(path)):
            raise SetupError(f"the engine cannot adapt {path}")
        if a.ndim != 2 or b.shape[1:] != a.shape[:1]:
            raise SetupError(f"the matrices A and B of {path} do not fit together")
        (layer, name), rank = place, len(a)
        scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
        module, halves = modules.MODULES[name], 2 if name == modules.FUSED_GATE_AND_UP else 1
        values = partial(_peft_values, a, b, scale, is_fused=halves == 2)
        weights.rows.append(Row(module, layer, rank, a.size + b.size, values))
        weights.shapes.add((module, a.shape[1], len(b) // halves))
    if tensors:
        raise SetupError(f"the engine cannot apply {min(tensors)}")
    return weights


def _peft_values(a: NDArray[Any], b: NDArray[Any], scale: float, *, is_fused: bool) -> NDArray[Any]:
    # Multiply the LoRA scale into the matrix B, because TensorRT-LLM has no input for a scale.
    b = b.astype(np.float32) * np.float32(scale)
    # TensorRT-LLM orders the halves of a fused gate and up projection opposite to transformers.
    if is_fused:
        b = np.roll(b, len(b) // 2, axis=0)
    return np.concatenate([a.astype(np.float32).ravel(), b.ravel()])


def _check_peft_config(config: dict[str, Any]) -> None:
    has_alpha = type(config.get("lora_alpha")) in (int, float)
    if config.get("peft_type", "LORA") != "LORA" or not has_alpha:
        raise SetupError(f"{PEFT_CONFIG} must have the peft_type LORA, and a lora_alpha")
    if used := [name for name, value in config.items() if value and name not in PLAIN_OPTIONS]:
        raise SetupError(f"{PEFT_CONFIG} sets {used[0]}, and the gateway serves only plain LoRA")
    initialization = config.get("init_lora_weights") or False
    if str(initialization).lower() not in PLAIN_INITIALIZATIONS:
        raise SetupError(
            f"its init_lora_weights, {initialization!r}, may have changed the base model: save it "
            "as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )
