"""Starting vLLM from the same model.json and multi_lora.json as NVIDIA's vLLM backend takes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vllm.config import StructuredOutputsConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM


@dataclass(frozen=True)
class Engine:
    """A running vLLM, with the adapters that it has loaded and the tasks that its model has."""

    llm: Any
    adapters: dict[str, Any]
    tasks: Sequence[str]

    @classmethod
    async def start(cls, folder: Path) -> Self:
        options = _with_safe_defaults(json.loads((folder / "model.json").read_bytes()))
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**options))
        try:
            adapters = await _load_adapters(llm, folder) if options["enable_lora"] else {}
            return cls(llm, adapters, await llm.get_supported_tasks())
        except BaseException:
            llm.shutdown()
            raise


def _with_safe_defaults(options: dict[str, Any]) -> dict[str, Any]:
    # With free white space in JSON, a model can write nothing else until its token limit.
    guides = {"disable_any_whitespace": True} | options.get("structured_outputs_config", {})
    # With "auto", requests can choose different libraries, and vLLM can run only one.
    if guides.get("backend", "auto") == "auto":
        guides["backend"] = "guidance"
    # The gateway separates reasoning itself. With a parser of its own, vLLM would apply no guide
    # until it had seen the reasoning end.
    guides["reasoning_parser"] = ""
    return options | {
        "structured_outputs_config": StructuredOutputsConfig(**guides),
        "reasoning_parser": "",
        "enable_lora": str(options.get("enable_lora")).lower() == "true",  # NVIDIA's allows "true".
    }


async def _load_adapters(llm: Any, folder: Path) -> dict[str, Any]:
    """Load every adapter now, because a bad one that is first read in a step kills the engine."""
    adapters = {}
    paths = json.loads((folder / "multi_lora.json").read_bytes())
    for number, (name, path) in enumerate(paths.items(), 1):
        adapters[name] = LoRARequest(name, number, path)
        try:
            await llm.add_lora(adapters[name])
        except Exception as error:
            raise ValueError(f"vLLM cannot load the adapter {name} from {path}: {error}") from error
    return adapters
