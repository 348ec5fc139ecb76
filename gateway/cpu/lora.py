"""LoRA for the CPU engine. Adapters come in TensorRT-LLM's format, and can share a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gateway.cpu.request import InvalidInputs
from gateway.lora import modules

Place = tuple[int, int]  # Identifies a linear layer by TensorRT-LLM's module id and layer number.


@dataclass(frozen=True)
class LoadedAdapter:
    """A LoRA adapter's matrices A and B, for each linear layer that it changes."""

    task_id: int
    matrices: dict[Place, tuple[Tensor, Tensor]]


class LoraLayers:
    """Hooks a model's linear layers to add each LoRA's update to the tokens that use that LoRA."""

    def __init__(self, model: nn.Module) -> None:
        # For each sequence in the current forward pass: its LoRA adapter and its number of tokens.
        self.spans: Sequence[tuple[LoadedAdapter | None, int]] = ()
        self._linears: dict[Place, tuple[str, nn.Linear]] = {}
        for path, linear in model.named_modules():
            if isinstance(linear, nn.Linear) and (found := modules.locate(path)):
                layer, name = found
                self._linears[place := (modules.MODULES[name], layer)] = name, linear
                linear.register_forward_hook(partial(self._add_updates, place))

    def load(self, task_id: int, weights: NDArray[Any], config: NDArray[Any]) -> LoadedAdapter:
        """Unpack a request's LoRA tensors. Errors copy TensorRT-LLM's, which clients match on."""
        if len(weights) != len(config):
            raise InvalidInputs("Assertion failed: lora_weights and lora_config differ in rows")
        matrices = {}
        for (module, layer, rank), row in zip(config.tolist(), torch.tensor(weights), strict=True):
            if (module, layer) not in self._linears:
                raise InvalidInputs(
                    f"lora module {module} of layer {layer} not enabled for this model"
                )
            name, linear = self._linears[module, layer]
            sizes = [rank * linear.in_features, rank * linear.out_features]
            if rank < 1 or sum(sizes) > len(row):
                raise InvalidInputs("Assertion failed: lora_weights has too few values")
            a, b = row[: sum(sizes)].clone().split(sizes)
            if name == modules.FUSED_GATE_AND_UP:
                b = b.roll(len(b) // 2)
            matrices[module, layer] = a.view(rank, -1), b.view(-1, rank)
        return LoadedAdapter(task_id, matrices)

    def _add_updates(
        self, place: Place, _: nn.Module, inputs: tuple[Tensor], output: Tensor
    ) -> None:
        start = 0
        for adapter, tokens in self.spans:
            if adapter and place in adapter.matrices:
                (a, b), own = adapter.matrices[place], slice(start, start + tokens)
                output[:, own] += inputs[0][:, own] @ a.T @ b.T
            start += tokens


class AdapterCache:
    """An LRU cache of LoRA adapters. Evicting an adapter does not affect requests that use it."""

    def __init__(self, layers: LoraLayers, size: int) -> None:
        self._layers, self._size = layers, size
        self._adapters: dict[int, LoadedAdapter] = {}  # LoRAs by task id, least recent first.

    def for_request(self, inputs: dict[str, Any]) -> LoadedAdapter | None:
        if "lora_task_id" not in inputs:
            return None
        task_id = inputs["lora_task_id"][0]
        if task_id in self._adapters:
            adapter = self._adapters.pop(task_id)
        elif "lora_weights" in inputs and "lora_config" in inputs:
            adapter = self._layers.load(task_id, inputs["lora_weights"], inputs["lora_config"])
        else:
            raise InvalidInputs(
                f"LoRA task {task_id} not found in cache. Please send LoRA weights with request"
            )
        self._adapters[task_id] = adapter
        if len(self._adapters) > self._size:
            del self._adapters[next(iter(self._adapters))]
        return adapter
