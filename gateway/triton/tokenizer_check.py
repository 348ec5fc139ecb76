"""Detecting that the gateway's tokenizer is not the model's, which would give only nonsense."""

import filecmp
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from gateway.errors import SetupError
from gateway.tokenizer import Tokenizer
from gateway.tokenizer.files import count, read_json, section
from gateway.tokenizer.model_config import model_config
from gateway.triton.tensors import is_filled_in

# The Triton config parameters that name a tokenizer, in TensorRT-LLM and in the CPU engine.
PARAMETERS = ("tokenizer_dir", "hf_model")
# The fraction by which an engine's vocabulary size may differ from the one in config.json, since
# models of one family pad theirs differently; and, with no config.json, exceed the tokenizer's.
MOST_DIFFERENCE, MOST_PADDING = 0.01, 0.05
WRONG_TOKENIZER = "The tokenizer is not this model's"


def named_tokenizer(config: Any) -> str | None:
    """The tokenizer that a model's Triton config names, or None if it names none."""
    values = (config.parameters[n].string_value for n in PARAMETERS if n in config.parameters)
    return next(filter(is_filled_in, values), None)


def wrong_tokenizer(proof: str) -> str:
    return f"{WRONG_TOKENIZER}: {proof}. Correct --tokenizer."


def check_tokenizer(tokenizer: Tokenizer, configs: Iterable[Any], vocab_size: int | None) -> None:
    """Raise if the tokenizer differs from one that Triton's configs name, or from `vocab_size`."""
    for named in filter(None, map(named_tokenizer, configs)):
        if _has_other_vocabulary(Path(named), tokenizer.folder):
            proof = "Triton's config names one with another vocabulary"
            raise SetupError(f"{wrong_tokenizer(proof)} If you leave it out, that one is taken.")
    if vocab_size and vocab_size not in vocabulary_sizes(tokenizer):
        own_size = tokenizer.vocab_size
        proof = f"it has {own_size} tokens, and the engine's vocabulary has {vocab_size}"
        raise SetupError(wrong_tokenizer(proof))


def check_sample(tokenizer: Tokenizer, text: str, ids: list[int]) -> None:
    """Raise unless the ids that the model's own tokenizer gives a text are that text in ours."""
    decoded = tokenizer.decode([i for i in ids if i < tokenizer.vocab_size])
    if decoded.lower().split() != text.lower().split():
        proof = "it reads the model's ids of a sample text as other words"
        raise SetupError(f"{wrong_tokenizer(proof)} If you leave it out, the model's own is taken.")


def vocabulary_sizes(tokenizer: Tokenizer) -> range:
    """The sizes that the vocabulary of a model with this tokenizer can have, padding included."""
    stated = count(model_config(tokenizer.folder), "vocab_size")
    smallest, largest = sorted([tokenizer.vocab_size, stated or tokenizer.vocab_size])
    padding = MOST_DIFFERENCE if stated else MOST_PADDING
    return range(int(smallest * (1 - MOST_DIFFERENCE)), int(largest * (1 + padding)) + 1)


def _has_other_vocabulary(*folders: Path) -> bool:
    """Whether two tokenizers map some id to different tokens. False if either is unreadable."""
    with suppress(SetupError, OSError):
        files = [folder / "tokenizer.json" for folder in folders]
        return _differ(*files, changed_at=tuple(file.stat().st_mtime_ns for file in files))
    return False


@cache
def _differ(file: Path, own_file: Path, changed_at: tuple[int, ...]) -> bool:
    """Whether two tokenizer.json files give some id different tokens.

    The answer is cached until a file changes, because parsing both would block the event loop.
    """
    if filecmp.cmp(file, own_file):
        return False
    theirs, own = _ordinary_tokens(file), _ordinary_tokens(own_file)
    return any(own.get(token_id, token) != token for token_id, token in theirs.items())


def _ordinary_tokens(file: Path) -> dict[int, str]:
    """A tokenizer's tokens by id, without the added ones, which fine-tunes often rename."""
    spec = read_json(file)
    vocabulary = section(spec, "model").get("vocab") or {}
    if isinstance(vocabulary, list):  # A Unigram model lists its tokens with their scores.
        vocabulary = {token: token_id for token_id, (token, _) in enumerate(vocabulary)}
    added = {token["id"] for token in spec.get("added_tokens", ())}
    return {token_id: token for token, token_id in vocabulary.items() if token_id not in added}
