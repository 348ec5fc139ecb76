"""What the model tells a gateway about itself, so that the gateway needs no settings."""

import base64
from pathlib import Path
from typing import Any

import vllm
from huggingface_hub import snapshot_download

from vllm_tokens.engine import Engine

VERSION = 1  # The version of the protocol.
SAMPLE = "the quick brown fox jumps over a lazy dog"  # By its ids, a gateway checks its tokenizer.
GUIDE_LIBRARIES = {"guidance": "llguidance", "xgrammar": "xgrammar"}  # By vLLM's name.
TOKENIZER_FILES = [
    "tokenizer*",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "spiece.model",
]
MODEL_FILES = ["config.json", "generation_config.json"]


def describe(engine: Engine, request: dict[str, Any]) -> dict[str, Any]:
    config, model = engine.llm.vllm_config, engine.llm.model_config
    images = model.multimodal_config if model.is_multimodal_model else None
    tokenizer = engine.llm.get_tokenizer()
    end_ids = model.try_get_generation_config().get("eos_token_id", [])
    size = model.get_vocab_size()
    description = {
        "version": VERSION,
        "engine": f"vLLM {vllm.__version__}",
        "name": model.served_model_name,
        "context_size": model.max_model_len,
        "vocabulary_size": size,
        "end_ids": [end_ids] if isinstance(end_ids, int) else end_ids or [],
        "sample": {"text": SAMPLE, "ids": tokenizer.encode(SAMPLE, add_special_tokens=False)},
        "adapters": list(engine.adapters),
        "guide_library": GUIDE_LIBRARIES.get(config.structured_outputs_config.backend),
        "max_top_logprobs": size if model.max_logprobs == -1 else min(model.max_logprobs, size),
        "max_images": images.get_limit_per_prompt("image") if images else 0,
        "generates": "generate" in engine.tasks,
        "embeds": "embed" in engine.tasks,
        "caches_prefixes": bool(config.cache_config.enable_prefix_caching),
    }
    if request.get("with_files"):
        files = _read(model.tokenizer, model.tokenizer_revision or model.revision, TOKENIZER_FILES)
        description["files"] = files | _read(model.model, model.revision, MODEL_FILES)
    return description


def _read(name_or_folder: str, revision: str | None, patterns: list[str]) -> dict[str, str]:
    """Some of a model's files in base64, by their paths. vLLM has downloaded them by now."""
    folder = Path(name_or_folder)
    if not folder.is_dir():
        folder = Path(snapshot_download(name_or_folder, revision=revision, allow_patterns=patterns))
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {str(f.relative_to(folder)): base64.b64encode(f.read_bytes()).decode() for f in files}
