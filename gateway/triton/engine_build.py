"""A TensorRT-LLM engine's build options, read from its config.json because Triton omits them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from gateway.errors import SetupError
from gateway.tokenizer.files import count, read_json, section


@dataclass(frozen=True, kw_only=True)
class EngineBuild:
    """An engine's limits and features. The defaults mean unknown, for when no config is given."""

    max_total_tokens: int | None = None
    max_input_tokens: int | None = None
    tokens_per_block: int | None = None
    vocab_size: int | None = None  # The engine's vocabulary can be larger than the tokenizer's.
    lacks_context_logits: bool = False
    lacks_generation_logits: bool = False
    lacks_lora_plugin: bool = False
    max_lora_rank: int | None = None
    lora_modules: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: Path | None) -> Self:
        if path is None:
            return cls()
        file = path / "config.json" if path.is_dir() else path
        config = read_json(file)
        build = section(config, "build_config") or section(config, "builder_config")
        plugins, lora = section(build, "plugin_config"), section(build, "lora_config")
        total, max_input = _token_limits(build, plugins)
        if not total:
            raise SetupError(
                f"{file} has no build_config.max_seq_len: give the config.json that trtllm-build "
                "wrote beside the engine."
            )
        return cls(
            max_total_tokens=total,
            max_input_tokens=max_input,
            tokens_per_block=count(plugins, "tokens_per_block"),
            vocab_size=count(section(config, "pretrained_config") or build, "vocab_size"),
            lacks_context_logits=build.get("gather_context_logits") is False,
            lacks_generation_logits=build.get("gather_generation_logits") is False,
            lacks_lora_plugin=not plugins.get("lora_plugin", True),
            max_lora_rank=count(lora, "max_lora_rank"),
            lora_modules=tuple(lora.get("lora_target_modules") or ()),
        )


def _token_limits(build: dict[str, Any], plugins: dict[str, Any]) -> tuple[int | None, int | None]:
    max_input, max_output = count(build, "max_input_len"), count(build, "max_output_len")
    total = count(build, "max_seq_len") or (max_input and max_output and max_input + max_output)
    packed = plugins.get("context_fmha") and plugins.get("remove_input_padding")
    if packed and "max_seq_len" in build:
        # With context FMHA and packed input, TensorRT-LLM ignores max_input_len, which is usually
        # left at 1024. The real input limit then depends on Triton's chunked-context setting, and
        # TensorRT-LLM refuses a longer prompt itself.
        return total, None
    return total, max_input
