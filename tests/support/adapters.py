"""Small LoRA adapters in PEFT's folder format, written without PEFT."""

import json

import numpy as np
from safetensors.numpy import save_file

HIDDEN_SIZE = 576  # SmolLM2's.


def matrices(module="self_attn.q_proj", layer=0, rank=2, sizes=(HIDDEN_SIZE,) * 2, seed=0):
    random, path = np.random.default_rng(seed), f"base_model.model.model.layers.{layer}.{module}"
    return {
        f"{path}.lora_A.weight": random.normal(size=(rank, sizes[0])).astype(np.float32),
        f"{path}.lora_B.weight": random.normal(size=(sizes[1], rank)).astype(np.float32),
    }


def write_adapter(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    defaults = {"peft_type": "LORA", "lora_alpha": 8}
    (folder / "adapter_config.json").write_text(json.dumps(defaults | config))
    return folder


def tensor_of(weights, dtype="f"):
    return np.stack(list(weights.padded_rows(dtype)))
