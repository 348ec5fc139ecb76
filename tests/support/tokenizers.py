"""Three real tokenizers: two byte-level BPE, and one SentencePiece with byte fallback."""

import shutil
import tempfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from gateway.tokenizer import Tokenizer
from gateway.tokenizer.files import TOKENIZER_FILES, model_folder

HUB = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
NAMES = [*HUB, "mistral"]
AWKWARD = ["a", " ", "  ", "\n", "\r\n", " world", "é", "e\u0301", "漢", "🦜", "123", "'s", "\x00"]
AWKWARD += ["<s>", "</s>", "<|im_end|>", "<|endoftext|>", "\u200b", "\u00a0", "!!"]
SCRATCH = tempfile.TemporaryDirectory(prefix="tokenizers-")


@cache
def folder(name):
    if name in HUB:
        return model_folder(HUB[name], TOKENIZER_FILES)
    from transformers import LlamaTokenizer

    source, converted = Path(SCRATCH.name, "source"), Path(SCRATCH.name, name)
    source.mkdir()
    shutil.copy(sentencepiece_model(), source / "tokenizer.model")
    LlamaTokenizer.from_pretrained(source, add_bos_token=True).save_pretrained(converted)
    return converted


def sentencepiece_model():
    """Mistral ships its first tokenizer inside its own package."""
    return distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1")


@cache
def tokenizer(name="smollm2", eos_token_ids=()):
    return Tokenizer.load(folder(name), eos_token_ids=eos_token_ids)


@cache
def transformers_tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder(name))


def ids(text):
    return tokenizer().encode(text)
