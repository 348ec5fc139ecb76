"""A transformers model that runs many sequences in one pass, each with a KV cache of its own.

The sequences' new tokens are laid end to end, with no padding. Only attention needs to know where
one ends, so any sequence can join, leave, or take several tokens in any pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM

ATTENTION = "triton_gateway_packed"


class KvCache:
    """One sequence's keys and values."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: dict[int, Tensor] = {}

    def extend(self, layer: int, new: Tensor) -> Tensor:
        """Both are [keys and values, heads, tokens, head size]: the new tokens, and all so far."""
        end = self.length + new.shape[2]
        store = self._layers.get(layer)
        if store is None or store.shape[2] < end:
            grown = new.new_empty(2, new.shape[1], end + end // 2 + 32, new.shape[3])
            if store is not None:
                grown[:, :, : self.length] = store[:, :, : self.length]
            store = self._layers[layer] = grown
        store[:, :, self.length : end] = new
        return store[:, :, :end]


Feed = tuple[KvCache, Sequence[int]]


class ModelRunner:
    def __init__(self, folder: str) -> None:
        AttentionInterface.register(ATTENTION, _attend)
        self._model: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False
        )
        config = self._model.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        self.context_size: int = getattr(config, "max_position_embeddings", None) or 2048
        self._switch_attention()

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        """Adds each feed's ids to its cache, and gives the logits after its last: a row a feed."""
        positions = [cache.length + n for cache, ids in feeds for n in range(len(ids))]
        logits: Tensor = self._model(
            input_ids=torch.tensor([[token_id for _, ids in feeds for token_id in ids]]),
            position_ids=torch.tensor([positions]),
            logits_to_keep=torch.tensor([len(ids) for _, ids in feeds]).cumsum(0) - 1,
            use_cache=False,
            feeds=feeds,
        ).logits[0]
        for cache, ids in feeds:
            cache.length += len(ids)
        return logits

    def _switch_attention(self) -> None:
        """A model that mixes tokens in any other way would leak one request into the next."""
        ids, cache = [token_id % self.vocab_size for token_id in range(100, 106)], KvCache()
        with torch.inference_mode():
            expected = self._model(torch.tensor([ids])).logits[0, -1]
        self._model.set_attn_implementation(ATTENTION)
        self.forward([(cache, ids[:4])])
        got = self.forward([(KvCache(), ids), (cache, ids[4:])])[-1]
        if not torch.allclose(got, expected, rtol=1e-3, atol=1e-2):
            raise ValueError(f"The CPU engine cannot run a {self._model.config.model_type} model.")


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    feeds: Sequence[Feed],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    sizes = [len(ids) for _, ids in feeds]
    new_states = torch.cat([key, value])
    parts = zip(feeds, torch.split(query, sizes, 2), torch.split(new_states, sizes, 2), strict=True)
    outputs = []
    for (cache, ids), queries, new in parts:
        seen = cache.extend(module.layer_idx, new)
        mask = _causal_mask(len(ids), seen.shape[2], sliding_window)
        outputs.append(
            scaled_dot_product_attention(
                queries, seen[:1], seen[1:], mask, scale=scaling, enable_gqa=True
            )
        )
    return torch.cat(outputs, 2).transpose(1, 2), None


def _causal_mask(new: int, total: int, window: int | None) -> Tensor | None:
    window = window or total
    if new == 1 and total <= window:
        return None
    return torch.ones(new, total, dtype=torch.bool).tril(total - new).triu(total - new - window + 1)
