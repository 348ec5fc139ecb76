import json
import shutil
from functools import cache

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from gateway.errors import SetupError
from gateway.request import Truncation
from gateway.tokenizer import Tokenizer
from gateway.tokenizer.offsets import character_spans
from tests.support.tokenizers import AWKWARD, NAMES, folder, sentencepiece_model, tokenizer

pytestmark = pytest.mark.slow


@cache
def library_tokenizer(name):
    return tokenizers.Tokenizer.from_file(str(folder(name) / "tokenizer.json"))


def edited(tmp_path, name, file, **changes):
    shutil.copytree(folder(name), tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | changes))
    return Tokenizer.load(tmp_path)


@given(
    st.sampled_from(NAMES),
    st.text(
        st.characters(codec="utf-8", min_codepoint=32, max_codepoint=0x2500)
        | st.sampled_from("\n漢🦜")
    ),
)
def test_an_encoding_spells_its_text_with_no_dummy_space(name, text):
    vocab = tokenizer(name)
    assert b"".join(map(vocab.piece, vocab.encode(text))).decode() == text


def test_a_dummy_space_from_a_normalizer_is_left_out_too(tmp_path):
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    normalizer = {"type": "Sequence", "normalizers": steps}
    llama2 = edited(
        tmp_path, "mistral", "tokenizer.json", normalizer=normalizer, pre_tokenizer=None
    )
    assert llama2.encode("END") == tokenizer("mistral").encode("END")
    assert llama2.encode_prompt("END") == [1, *llama2.encode(" END")]


def test_t5_is_accepted():
    t5 = Tokenizer.load("google-t5/t5-small")
    assert b"".join(map(t5.piece, t5.encode("one two"))) == b"one two"


def test_a_tokenizer_whose_text_is_not_its_bytes_joined_cannot_be_streamed():
    assert (
        "cannot be streamed" in Tokenizer.load("distilbert/distilbert-base-uncased").decoding_error
    )
    assert [tokenizer(name).decoding_error for name in NAMES] == [None] * 3


@pytest.mark.parametrize("text", ["Hello", "<s>Hello"])
def test_a_prompt_gets_exactly_one_bos(text):
    ids = tokenizer("mistral").encode_prompt(text)
    assert (ids[0], ids.count(1)) == (1, 1)
    assert [i for i, _ in tokenizer("mistral").locate(text, add_special_tokens=True)] == ids


def test_a_prompt_gets_no_bos_unless_it_is_wanted():
    assert 1 not in tokenizer("mistral").encode_prompt("Hello", add_special_tokens=False)
    assert tokenizer().encode_prompt("Hello") == tokenizer().encode("Hello")


def test_a_bos_that_only_the_config_asks_for_is_added(tmp_path):
    vocab = edited(tmp_path, "smollm2", "tokenizer_config.json", add_bos_token=True)
    assert vocab.locate("Hello", add_special_tokens=True) == [(1, (0, 0)), (19556, (0, 5))]


@given(st.sampled_from(NAMES), st.lists(st.sampled_from(AWKWARD), max_size=8).map("".join))
def test_offsets_are_those_of_the_tokenizers_library(name, text):
    encoding = library_tokenizer(name).encode(text, add_special_tokens=False)
    located = tokenizer(name).locate(text, add_special_tokens=False)
    assert located == list(zip(encoding.ids, encoding.offsets, strict=True))


def test_a_changed_token_is_not_mistaken_for_a_later_one():
    text, pieces = "Cafe\u0301 ou café noir", ["Caf", "é", " ou", " caf", "é", " noir"]
    spans = character_spans(text, map(str.encode, pieces))
    assert [text[start:end].strip() for start, end in spans[2:]] == ["ou", "caf", "é", "noir"]


def test_offsets_recover_after_text_that_a_normalizer_changed():
    text = "One " + "Ｗｉｄｅ " * 30 + "two three"  # noqa: RUF001
    *_, two, three = Tokenizer.load("google-t5/t5-small").locate(text, add_special_tokens=False)
    assert [text[start:stop].strip() for _, (start, stop) in (two, three)] == ["two", "three"]


def test_truncation_saved_in_the_file_does_not_cut_prompts(tmp_path):
    saved = tokenizers.Tokenizer.from_file(str(folder("gpt2") / "tokenizer.json"))
    saved.enable_truncation(2)
    saved.save(str(tmp_path / "tokenizer.json"))
    assert len(Tokenizer.load(tmp_path).encode_prompt("a b c d")) == 4


def test_end_ids_are_the_tokenizers_and_then_the_generation_configs(tmp_path):
    assert tokenizer("gpt2").end_ids == (50256,)
    assert edited(tmp_path, "smollm2", "generation_config.json", eos_token_id=[0, 2]).end_ids == (
        2,
        0,
    )
    assert Tokenizer.load(tmp_path, eos_token_ids=[7]).end_ids == (2, 7)


def test_a_folder_with_only_a_sentencepiece_model_is_converted(tmp_path):
    shutil.copy(sentencepiece_model(), tmp_path / "tokenizer.model")
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    config |= {"bos_token": "<s>", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert Tokenizer.load(tmp_path).encode_prompt("Hi 🦜") == tokenizer("mistral").encode_prompt(
        "Hi 🦜"
    )


@pytest.mark.parametrize("has_vocabulary", [True, False])  # A download from the Hub leaves it out.
def test_a_tokenizer_that_is_python_code_is_never_run_and_the_error_names_the_cure(
    tmp_path, has_vocabulary
):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    if has_vocabulary:
        (tmp_path / "tiktoken.model").write_text("YQ== 0\n")
    with pytest.raises(SetupError, match=r"is Python code.*convert it once.*docs/deployment\.md"):
        Tokenizer.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("unit", ["plain words ", " ", "漢字", "1234567"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_part_is_found_only_in_a_text_with_more_tokens(name, unit, side):
    vocab, text = tokenizer(name), f"A{unit * (100_000 // len(unit))}Z"
    tokens = len(vocab.encode(text))
    assert vocab.part_over(text, tokens, side) is None
    part = vocab.part_over(text, tokens // 4, side)
    assert tokens // 4 < len(vocab.encode(part)) < tokens // 2
    assert text.endswith(part) if side == "left" else text.startswith(part)


@pytest.mark.parametrize("written", ["", "<repo_name>", "<repo_name><file_sep>"])
def test_a_prefix_of_two_tokens_comes_once_and_outlasts_truncation(tmp_path, written):
    encoder = tokenizers.Tokenizer.from_file(str(folder("smollm2") / "tokenizer.json"))
    prefix = [(text, encoder.token_to_id(text)) for text in ("<repo_name>", "<file_sep>")]
    encoder.post_processor = tokenizers.processors.TemplateProcessing(
        "<repo_name> <file_sep> $A", special_tokens=prefix
    )
    encoder.save(str(tmp_path / "tokenizer.json"))
    vocab = Tokenizer.load(tmp_path)
    ids = vocab.encode_prompt(f"{written}One two")
    assert vocab.decode(ids) == "<repo_name><file_sep>One two"
    assert vocab.decode(vocab.truncated(ids, ids, Truncation(3))) == "<repo_name><file_sep> two"
