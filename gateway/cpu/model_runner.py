"""A transformers model that runs many sequences in one forward pass, each with its own KV cache.

The sequences' new tokens are concatenated with no padding. Only attention needs to know the
boundaries, so any sequence can join, leave, or add several tokens in any pass.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM

from gateway.cpu.lora import LoadedAdapter, LoraLayers

ATTENTION = "triton_gateway_packed"


class KvCache:
    """One sequence's attention keys and values for every layer, and the LoRA that produced them."""

    def __init__(self, adapter: LoadedAdapter | None = None) -> None:
        self.adapter, self.length = adapter, 0
        self._layers: dict[int, Tensor] = {}

    @property
    def size_in_bytes(self) -> int:
        """The size of the cached keys and values, not counting preallocated space."""
        return sum(store[:, :, : self.length].nbytes for store in self._layers.values())

    def first(self, length: int, adapter: LoadedAdapter | None = None) -> "KvCache":
        """Copy the KV cache's first `length` tokens, for a sequence that uses `adapter`."""
        copy = KvCache(adapter)
        copy.length = length
        copy._layers = {n: store[:, :, :length].clone() for n, store in self._layers.items()}
        return copy

    def extend(self, layer: int, new: Tensor) -> Tensor:
        """Append to a layer's KV cache, and return all of it as [2, heads, tokens, head size]."""
        end = self.length + new.shape[2]
        store = self._layers.get(layer)
        if store is None or store.shape[2] < end:
            grown = new.new_empty(2, new.shape[1], end + end // 2 + 32, new.shape[3])
            if store is not None:
                grown[:, :, : self.length] = store[:, :, : self.length]
            store = self._layers[layer] = grown
        store[:, :, self.length : end] = new
        return store[:, :, :end]


# One sequence's share of a forward pass: its KV cache and its new token ids.
Segment = tuple[KvCache, Sequence[int]]


class ModelRunner:
    """Loads a causal language model, and runs forward passes over packed sequences."""

    def __init__(self, folder: str) -> None:
        AttentionInterface.register(ATTENTION, _attend)
        self._model: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False
        )
        config = self._model.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        self.context_size: int = getattr(config, "max_position_embeddings", None) or 2048
        self.lora = LoraLayers(self._model)
        self._switch_attention()

    @torch.inference_mode()
    def forward(
        self, segments: Sequence[Segment], scored: Collection[KvCache] = ()
    ) -> list[Tensor]:
        """Run one forward pass, extending each sequence's KV cache, and return each one's logits.

        The logits cover only the last token, or every new token if the cache is in `scored`.
        """
        positions = [cache.length + n for cache, ids in segments for n in range(len(ids))]
        rows = [len(ids) if cache in scored else 1 for cache, ids in segments]
        ends = accumulate(len(ids) for _, ids in segments)
        kept = [n for end, count in zip(ends, rows, strict=True) for n in range(end - count, end)]
        self.lora.spans = [(cache.adapter, len(ids)) for cache, ids in segments]
        logits: Tensor = self._model(
            input_ids=torch.tensor([[token_id for _, ids in segments for token_id in ids]]),
            position_ids=torch.tensor([positions]),
            logits_to_keep=torch.tensor(kept),
            use_cache=False,
            segments=segments,
        ).logits[0]
        for cache, ids in segments:
            cache.length += len(ids)
        return list(torch.split(logits, rows))

    def _switch_attention(self) -> None:
        """Switch the model to packed attention, and verify that its logits do not change.

        A model that mixes tokens outside attention would leak one request into another.
        """
        ids, cache = [token_id % self.vocab_size for token_id in range(100, 106)], KvCache()
        with torch.inference_mode():
            expected = self._model(torch.tensor([ids])).logits[0, -1]
        self._model.set_attn_implementation(ATTENTION)
        self.forward([(cache, ids[:4])])
        got = self.forward([(KvCache(), ids), (cache, ids[4:])])[-1][0]
        if not torch.allclose(got, expected, rtol=1e-3, atol=1e-2):
            raise ValueError(f"The CPU engine cannot run a {self._model.config.model_type} model.")


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    segments: Sequence[Segment],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    sizes = [len(ids) for _, ids in segments]
    all_queries = torch.split(query, sizes, 2)
    new_states = torch.split(torch.cat([key, value]), sizes, 2)
    outputs = []
    for (cache, ids), queries, new in zip(segments, all_queries, new_states, strict=True):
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
