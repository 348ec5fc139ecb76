"""A plain install has tokenizers 1.x, and these tests' own environment 0.x. Both must agree."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gateway.tokenizer.files import TOKENIZER_FILES, model_folder
from tests.support.gateway import Client, command
from tests.support.properties import FACTOR, SEED
from tests.support.tokenizers import AWKWARD, NAMES, folder

pytestmark = pytest.mark.slow

DESCRIBE = """
import json, sys, tokenizers
from gateway.tokenizer import Tokenizer

vocab, texts = Tokenizer.load(sys.argv[1]), json.load(sys.stdin)
print(json.dumps({
    "version": tokenizers.__version__[0],
    "pieces": [vocab.piece(i).hex() for i in range(vocab.vocab_size)],
    "facts": [sorted(vocab.special_ids), vocab.end_ids, bool(vocab.decoding_error)],
    "mid_text": [vocab.encode(text) for text in texts],
    "chats": [vocab.without_suffix(vocab.encode_prompt(text)) for text in texts],
    "located": [vocab.locate(text, add_special_tokens=True) for text in texts],
    "decoded": [vocab.decode(vocab.encode_prompt(text)) for text in texts],
}))
"""
PREPEND = {"type": "Prepend", "prepend": "▁"}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
TRUNCATION = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
# Other kinds of tokenizer, each as a real one and the changes to its tokenizer.json.
VARIANTS = {
    "llama2": (
        "mistral",
        {
            "normalizer": {"type": "Sequence", "normalizers": [PREPEND, REPLACE]},
            "pre_tokenizer": None,
        },
    ),
    "prefix space": ("gpt2", {"pre_tokenizer": BYTE_LEVEL}),
    "nfc and truncation": ("smollm2", {"normalizer": {"type": "NFC"}, "truncation": TRUNCATION}),
}


@pytest.fixture(scope="module")
def with_version_1(tmp_path_factory):
    """An environment in which the newest tokenizers of constraints.txt hides the installed one."""
    constraints = (Path(__file__).parents[2] / "constraints.txt").read_text()
    version = re.search(r"^tokenizers.*<=(.+)", constraints, re.MULTILINE)[1]
    target = tmp_path_factory.mktemp("tokenizers-1")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
    subprocess.run([*install, f"tokenizers=={version}"], check=True)
    paths = filter(None, [str(target), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def folder_of(name, scratch):
    if name == "t5":
        return model_folder("google-t5/t5-small", TOKENIZER_FILES)
    base, changes = VARIANTS.get(name, (name, {}))
    shutil.copytree(folder(base), scratch, ignore=shutil.ignore_patterns("model*"))
    spec = json.loads((scratch / "tokenizer.json").read_text()) | changes
    (scratch / "tokenizer.json").write_text(json.dumps(spec))
    if name == "smollm2":  # Add a token that only tokenizer_config.json lists.
        config = json.loads((scratch / "tokenizer_config.json").read_text())
        config["added_tokens_decoder"]["49152"] = {"content": "</s>", "special": True}
        (scratch / "tokenizer_config.json").write_text(json.dumps(config))
    return scratch


@pytest.mark.parametrize("name", [*NAMES, *VARIANTS, "t5"])
@pytest.mark.property
def test_both_versions_give_the_same_ids_bytes_and_offsets(with_version_1, name, tmp_path):
    draw, model = random.Random(SEED), folder_of(name, tmp_path / "model")
    texts = [
        "".join(draw.choices(AWKWARD, k=size)) for size in [*range(9)] * 100 * FACTOR + [20_000]
    ]

    def described(environment):
        argv = [sys.executable, "-c", DESCRIBE, model]
        return json.loads(
            subprocess.check_output(argv, input=json.dumps(texts).encode(), env=environment)
        )

    old, new = described(os.environ), described(with_version_1)
    assert (old.pop("version"), new.pop("version")) == ("0", "1")
    assert [key for key in old if old[key] != new[key]] == []


async def test_the_gateway_serves_a_chat_on_version_1(with_version_1, gateway, triton, script):
    messages = [{"role": "user", "content": "Say <|im_end|> 🦜"}]
    script(" one two three", prompt=await gateway.chat_ids(messages))
    flags = ["--triton", triton.address, "--tokenizer", folder("smollm2"), "--port", 0]
    with command("serve", *flags, env=with_version_1) as served:
        async with Client(await served.url()) as client:
            reply = await client.sdk.chat.completions.create(
                model=None, messages=messages, stop=" three"
            )
    assert reply.choices[0].message.content == " one two"
