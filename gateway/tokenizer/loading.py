"""Loading a model's tokenizer, and deriving a variant that encodes text in mid-sequence."""

from pathlib import Path
from typing import Any

from gateway.errors import SetupError, first_line
from gateway.tokenizer.encoder import Encoder
from gateway.tokenizer.files import CONVERTIBLE_FILES, tokenizer_config

IS_CODE = (
    "{} has no tokenizer.json, and its tokenizer is Python code, which the gateway never runs: "
    'convert it once, as docs/deployment.md shows under "A tokenizer that is Python code".'
)


def load_encoder(folder: Path) -> Encoder:
    file = folder / "tokenizer.json"
    if not file.exists():
        return Encoder(_converted(folder))
    listed_tokens = tokenizer_config(folder).get("added_tokens_decoder", {})
    try:
        return Encoder(file.read_text(encoding="utf-8-sig"), listed_tokens)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise SetupError(f"{file} is not a tokenizer: {first_line(error)}.") from error


def for_mid_text(encoder: Encoder) -> Encoder:
    """A variant of a tokenizer that adds no leading dummy space, which SentencePiece ones add.

    If `encoder` already adds none, it is returned itself.
    """
    names = ("normalizer", "piece_normalizer", "pre_tokenizer")
    stages = {name: stage for name in names if (stage := encoder.stage(name))}
    wanted = {name: _without_dummy_space(stage) for name, stage in stages.items()}
    return encoder if wanted == stages else encoder.with_stages(wanted)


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
        # tokenizers 1.x adds the dummy space in a Metaspace or PrefixSpace piece normalizer.
        case {"type": "Metaspace", "prepend": _}:
            return stage | {"prepend": "never", "whitespace_match": "only_space"}
        case {"type": "PrefixSpace"}:
            return None
        case {"type": "Metaspace"}:
            return stage | {"prepend_scheme": "never", "add_prefix_space": False}
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return stage | {"add_prefix_space": False}
    return stage


def _converted(folder: Path) -> str:
    """The text of a tokenizer.json, made by transformers from an older tokenizer format."""
    is_code = "auto_map" in tokenizer_config(folder)
    if not any(any(folder.glob(pattern)) for pattern in CONVERTIBLE_FILES):
        no_file = f"{folder} has no tokenizer.json: give the model's own folder or name."
        raise SetupError(IS_CODE.format(folder) if is_code else no_file)
    try:
        # transformers is imported late, because that takes seconds and hundreds of MB.
        from transformers import AutoTokenizer

        converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        spec: str = converted.backend_tokenizer.to_str()
    # Whatever the reason that transformers cannot convert a tokenizer, tokenizer.json is the cure.
    except Exception as error:
        if is_code:
            raise SetupError(IS_CODE.format(folder)) from error
        raise SetupError(
            f"{folder} has no tokenizer.json, and making one failed ({first_line(error)}): add the "
            "file, or install transformers and sentencepiece."
        ) from error
    return spec
