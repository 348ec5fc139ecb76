"""Loading a model's `tokenizers.Tokenizer`, and deriving a variant for text in mid-sequence."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from gateway.errors import SetupError, first_line
from gateway.tokenizer.files import tokenizer_config

TOKEN_FLAGS = ("special", "lstrip", "rstrip", "normalized", "single_word")


def load_encoder(folder: Path) -> tokenizers.Tokenizer:
    file = folder / "tokenizer.json"
    if not file.exists():
        return encoder_from(_converted(folder))
    try:
        encoder = encoder_from(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise SetupError(f"{file} is not a tokenizer: {first_line(error)}.") from error
    _add_listed_tokens(encoder, tokenizer_config(folder).get("added_tokens_decoder", {}))
    return encoder


def _add_listed_tokens(encoder: tokenizers.Tokenizer, listed: dict[str, Any]) -> None:
    """Add the tokens that only tokenizer_config.json lists, as transformers does."""
    next_id = encoder.get_vocab_size()
    # The library gives a new token the next free id, so one that is listed after a gap is left out.
    while (token := listed.get(str(next_id))) and encoder.token_to_id(token["content"]) is None:
        flags = {flag: bool(token[flag]) for flag in TOKEN_FLAGS if flag in token}
        encoder.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
        next_id += 1


def encoder_from(spec: str) -> tokenizers.Tokenizer:
    encoder = tokenizers.Tokenizer.from_str(spec)
    # tokenizer.json may have truncation or padding turned on, which must not apply to prompts.
    encoder.no_truncation()
    encoder.no_padding()
    return encoder


def for_mid_text(encoder: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A tokenizer that adds no dummy space at the start of a text, as SentencePiece ones do.

    If `encoder` already adds none, it is returned itself.
    """
    # Inspect only the normalizer and pre-tokenizer, because the whole tokenizer is megabytes of
    # JSON.
    stages = {
        name: json.loads(stage.__getstate__())
        for name in ("normalizer", "pre_tokenizer")
        if (stage := getattr(encoder, name)) is not None
    }
    wanted = {name: _without_dummy_space(stage) for name, stage in stages.items()}
    if wanted == stages:
        return encoder
    return encoder_from(json.dumps(json.loads(encoder.to_str()) | wanted))


def _without_dummy_space(stage: Any) -> Any:
    match stage:
        case {"type": "Sequence"}:
            return {
                key: [_without_dummy_space(s) for s in value] if isinstance(value, list) else value
                for key, value in stage.items()
            }
        case {"type": "Prepend"}:
            return {"type": "Sequence", "normalizers": []}
        # T5's WhitespaceSplit drops real spaces, which would be lost once no dummy space is added.
        case {"type": "WhitespaceSplit"}:
            return {"type": "Sequence", "pretokenizers": []}
        case {"type": "Metaspace"}:
            return stage | {"prepend_scheme": "never", "add_prefix_space": False}
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return stage | {"add_prefix_space": False}
    return stage


def _converted(folder: Path) -> str:
    """The text of a tokenizer.json, made by transformers from an older tokenizer format."""
    if not any(any(folder.glob(pattern)) for pattern in ("*.model", "vocab.*")):
        raise SetupError(f"{folder} has no tokenizer.json: give the model's own folder or name.")
    try:
        # Imported only here, since it takes seconds and hundreds of MB.
        from transformers import AutoTokenizer

        converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        spec: str = converted.backend_tokenizer.to_str()
    # However the conversion fails, the remedy is to supply tokenizer.json.
    except Exception as error:
        raise SetupError(
            f"{folder} has no tokenizer.json, and making one failed ({first_line(error)}): "
            "add the file, or install transformers and sentencepiece."
        ) from error
    return spec
