"""TensorRT-LLM's ids for the linear layers that a LoRA adapter can change."""

import re
from enum import IntEnum


class Module(IntEnum):
    """TensorRT-LLM's LoRA module ids, under the names of `trtllm-build --lora_target_modules`."""

    attn_qkv = 0
    attn_q = 1
    attn_k = 2
    attn_v = 3
    attn_dense = 4
    # NVIDIA's LoRA converter gives gate_proj id 5 and up_proj id 7, though its comments swap them.
    mlp_h_to_4h = 5
    mlp_4h_to_h = 6
    mlp_gate = 7


FUSED_GATE_AND_UP = "mlp.gate_up_proj"
# TensorRT-LLM's LoRA module id for each name that a linear layer has in a transformers model.
MODULES = {
    "self_attn.qkv_proj": Module.attn_qkv,
    "self_attn.query_key_value": Module.attn_qkv,
    "self_attn.q_proj": Module.attn_q,
    "self_attn.k_proj": Module.attn_k,
    "self_attn.v_proj": Module.attn_v,
    "self_attn.o_proj": Module.attn_dense,
    "self_attn.dense": Module.attn_dense,
    "mlp.gate_proj": Module.mlp_h_to_4h,
    "mlp.c_fc": Module.mlp_h_to_4h,
    FUSED_GATE_AND_UP: Module.mlp_h_to_4h,
    "mlp.down_proj": Module.mlp_4h_to_h,
    "mlp.c_proj": Module.mlp_4h_to_h,
    "mlp.up_proj": Module.mlp_gate,
}
PATH = re.compile(rf"(?!.*vis(?:ion|ual)).*\blayers\.(\d+)\.({'|'.join(map(re.escape, MODULES))})")


def locate(path: str) -> tuple[int, str] | None:
    """Split a path such as `model.layers.3.mlp.up_proj` into its layer and a `MODULES` key."""
    found = PATH.fullmatch(path)
    return (int(found[1]), found[2]) if found else None
