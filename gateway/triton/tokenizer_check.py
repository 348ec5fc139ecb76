"""Signs that the gateway's tokenizer is not the model's. A wrong one gives only nonsense."""

import filecmp
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from gateway.errors import SetupError
from gateway.tokenizer import Tokenizer
from gateway.tokenizer.files import count, read_json, read_json_if_present, section

PARAMETERS = ("tokenizer_dir", "hf_model")  # TensorRT-LLM's, and the CPU engine's.
MOST_PADDING = 0.01  # Models of one family pad their vocabulary to slightly different sizes.


def named_tokenizer(config: Any) -> str | None:
    """The tokenizer that a model's Triton config names. NVIDIA's templates leave `${name}`."""
    values = (
        config.parameters[name].string_value for name in PARAMETERS if name in config.parameters
    )
    return next((value for value in values if value and not value.startswith("${")), None)


def wrong_tokenizer(sign: str) -> str:
    return (
        f"The tokenizer may not be this model's: {sign}. Check --tokenizer, and run "
        "`triton-gateway check`."
    )


def disagreement(tokenizer: Tokenizer, named: str | None, vocab_size: int | None) -> str | None:
    """A warning, if the tokenizer differs from the one that Triton names or from its size."""
    if named and _has_other_vocabulary(Path(named), tokenizer.folder):
        return wrong_tokenizer(
            "Triton's config names one with another vocabulary, which is taken if you give none"
        )
    config = read_json_if_present(tokenizer.folder / "config.json")
    sizes = [tokenizer.vocab_size, count(config | section(config, "text_config"), "vocab_size")]
    if vocab_size and not any(abs(vocab_size - s) <= MOST_PADDING * s for s in sizes if s):
        return wrong_tokenizer(
            f"it has {tokenizer.vocab_size} tokens, and the engine's vocabulary has {vocab_size}"
        )
    return None


@cache  # A dialect asks on the event loop, and two large files take long to parse.
def _has_other_vocabulary(folder: Path, own_folder: Path) -> bool:
    """False also if the folder cannot be read from here."""
    with suppress(SetupError, OSError):
        files = folder / "tokenizer.json", own_folder / "tokenizer.json"
        if not filecmp.cmp(*files):
            theirs, own = (section(read_json(file), "model").get("vocab") for file in files)
            return theirs != own
    return False
