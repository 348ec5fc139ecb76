"""The `tokenizers` objects behind a model's folder."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from gateway.errors import SetupError
from gateway.tokenizer.files import first_line, read_json


def load_encoders(folder: Path) -> tuple[tokenizers.Tokenizer, tokenizers.Tokenizer]:
    """One encoder for the start of a text, and one for its middle, which adds no dummy space."""
    file = folder / "tokenizer.json"
    spec = read_json(file) if file.exists() else _converted(folder)
    try:
        start = encoder_from(spec)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise SetupError(f"{file} is not a tokenizer: {first_line(error)}.") from error
    mid_text = mid_text_spec(spec)
    return start, start if mid_text == spec else encoder_from(mid_text)


def encoder_from(spec: dict[str, Any]) -> tokenizers.Tokenizer:
    # A text is never cut or padded just because the file was saved that way.
    return tokenizers.Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))


def mid_text_spec(spec: dict[str, Any]) -> dict[str, Any]:
    stages = spec.keys() & {"normalizer", "pre_tokenizer"}
    return spec | {stage: _without_dummy_space(spec[stage]) for stage in stages}


def _without_dummy_space(stage: Any) -> Any:
    match stage:
        case {"type": "Sequence"}:
            return {
                key: [_without_dummy_space(s) for s in value] if isinstance(value, list) else value
                for key, value in stage.items()
            }
        case {"type": "Prepend"}:
            return {"type": "Sequence", "normalizers": []}
        case {"type": "WhitespaceSplit"}:  # T5 drops real spaces, and counts on dummy ones.
            return {"type": "Sequence", "pretokenizers": []}
        case {"type": "Metaspace"}:
            return stage | {"prepend_scheme": "never", "add_prefix_space": False}
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return stage | {"add_prefix_space": False}
    return stage


def _converted(folder: Path) -> dict[str, Any]:
    if not any(any(folder.glob(pattern)) for pattern in ("*.model", "vocab.*")):
        raise SetupError(f"{folder} has no tokenizer.json: give the model's own folder or name.")
    try:
        from transformers import AutoTokenizer  # Seconds and hundreds of MB, so only here.

        converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        spec: dict[str, Any] = json.loads(converted.backend_tokenizer.to_str())
    except Exception as error:  # Whatever the conversion trips on, the remedy is the same.
        raise SetupError(
            f"{folder} has no tokenizer.json, and making one failed ({first_line(error)}): "
            "add the file, or install transformers and sentencepiece."
        ) from error
    return spec
