"""Reading a model's config.json, and its context length."""

from pathlib import Path
from typing import Any

from gateway.tokenizer.files import count, read_json_if_present, section


def model_config(folder: Path) -> dict[str, Any]:
    """The config of the language model, which a vision model keeps under `text_config`."""
    config = read_json_if_present(folder / "config.json")
    return config | section(config, "text_config")


def context_size(folder: Path) -> int | None:
    """The model's context length, for prompt and output together, as its config files give it."""
    config = model_config(folder)
    return (
        _scaled_positions(config)
        or count(config, "n_positions")
        or count(read_json_if_present(folder / "tokenizer_config.json"), "model_max_length")
    )


def _scaled_positions(config: dict[str, Any]) -> int | None:
    """`max_position_embeddings`, lengthened by the model's RoPE scaling, as engines read it."""
    positions = count(config, "max_position_embeddings")
    rope = section(config, "rope_scaling") or section(config, "rope_parameters")
    kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
    # With other RoPE types, and in Gemma 3, max_position_embeddings already includes the scaling.
    is_gemma3 = "gemma3" in str(config.get("model_type"))
    is_unscaled = kind in ("linear", "dynamic", "yarn") and not is_gemma3
    if not (positions and is_unscaled and isinstance(factor, int | float)):
        return positions
    original = count(rope, "original_max_position_embeddings") or positions
    return max(positions, int(min(original * factor, 2**31 - 1)))
