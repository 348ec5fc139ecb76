import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from gateway.guides import (
    BatchLogitsProcessor,
    FastForward,
    Generate,
    Guide,
    GuideError,
    GuideLogitsProcessor,
    IllegalToken,
    Write,
)
from tests.support.tokenizers import HUB, NAMES, folder, ids, tokenizer, transformers_tokenizer

pytestmark = pytest.mark.slow

EOS, SIZE = 2, 49152
SENTENCE = "The answer is (yes|no), and the number is [0-9]{1,3}"


def regex(pattern=SENTENCE):
    return Guide.from_regex(pattern, transformers_tokenizer("smollm2"))


def allowed(processor, generated):
    return np.flatnonzero(np.isfinite(processor(generated, np.zeros(SIZE, np.float32)))).tolist()


def accepts(guide, token_ids):
    try:
        guide.copy().advance([*token_ids, guide.eos_token_id])
    except IllegalToken:
        return False
    return True


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("make", "source", "good", "bad"),
    [
        (Guide.from_regex, r"\d+(\.\d+)?", ["7", "3.14"], ["", "3.", " 7", "x", "٣"]),
        (
            Guide.from_choices,
            ["a", "a.b", 'q"\\\n\b', "漢🦜", ""],
            ["a", "a.b", 'q"\\\n\b', "漢🦜", ""],
            ["axb", "漢"],
        ),
        (
            Guide.from_json_schema,
            {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
            ["[1, 2]"],
            ["[1,", '["a"]'],
        ),
        (Guide.from_json_schema, '{"oneOf": [{"type": "integer"}, {"minimum": 3}]}', ["1"], ["a"]),
        (
            Guide.from_ebnf,
            'root ::= "(" root ")" | start\nstart ::= [a-c\\-]+',
            ["((a-b))"],
            ["(a"],
        ),
        (
            Guide.from_ebnf,
            'root ::= n "0\\u00e9" [\\u0100-\\u0105]\nn ::= [0-9]+',
            ["100éă"],
            ["101éă"],
        ),
    ],
)
def test_a_guide_takes_just_the_texts_of_its_grammar(name, make, source, good, bad):
    guide = make(source, transformers_tokenizer(name))
    assert [text for text in good + bad if accepts(guide, tokenizer(name).encode(text))] == good


@pytest.mark.parametrize(
    ("make", "source", "reason"),
    [
        (Guide.from_regex, "(a", "unclosed group"),
        (Guide.from_regex, r"[^\s\S]", "no text can fit"),
        (Guide.from_json_schema, {"type": "strin"}, "Invalid type"),
        (Guide.from_json_schema, "{", "Expecting"),
        (Guide.from_choices, [], "one or more"),
        (Guide.from_choices, "yes", "list"),
        (Guide.from_ebnf, "root ::= other", "no rule named other"),
        (Guide.from_ebnf, 'start: "a"', "Expected ::="),
    ],
)
def test_a_bad_grammar_is_refused_with_its_reason(make, source, reason):
    with pytest.raises(GuideError, match=reason):
        make(source, transformers_tokenizer("smollm2"))


@pytest.mark.parametrize("name", NAMES)
def test_forced_text_is_written_as_text_with_no_dummy_space(name):
    text, vocab = "END <s> <|im_start|> <|endoftext|> é", tokenizer(name)
    forward, written = FastForward(Guide.from_choices([text], transformers_tokenizer(name))), []
    while tokens := forward(written):
        written += tokens
    assert b"".join(map(vocab.piece, written[:-1])).decode() == text
    assert [i for i in written if i in vocab.special_ids] == [vocab.end_ids[0]]


def test_instructions_alternate_between_write_and_generate():
    guide = regex()
    assert guide.next_instruction() == Write(ids("The answer is"))
    guide.advance(ids("The answer is"))
    choice = guide.next_instruction()
    guide.advance(ids(" no, and the number is 123"))
    assert guide.next_instruction() == Write([EOS])
    assert isinstance(choice, Generate)
    assert "legal_next_tokens" not in vars(choice)
    assert {*ids(" yes"), *ids(" no"), *ids(" ")} < set(choice.legal_next_tokens)


@pytest.mark.parametrize("stray", [*ids(" maybe"), EOS, -1, 10**6])
def test_an_illegal_token_leaves_the_guide_as_it_was(stray):
    guide = regex()
    with pytest.raises(IllegalToken, match=f"token {stray} at position 3"):
        guide.advance([*ids("The answer is"), stray])
    assert guide.next_instruction() == Write(ids("The answer is"))


def test_a_copy_shares_no_progress():
    first = regex()
    first.advance(ids("The"))
    second = first.copy()
    first.advance(ids(" answer is yes"))
    assert second.next_instruction() == Write(ids(" answer is"))
    second.move_to([])
    assert first.next_instruction().tokens[:2] == ids(", and")


def test_a_write_allows_its_first_token_alone():
    guide = regex()
    assert len(guide.next_instruction().tokens) == 3
    assert allowed(GuideLogitsProcessor(guide), []) == ids("The")


def test_the_processor_catches_up_over_several_tokens():
    processor, path = GuideLogitsProcessor(regex()), ids("The answer is yes, and")
    assert [allowed(processor, path[:n]) for n in (0, 1, 5)] == [[path[0]], [path[1]], [path[5]]]


PATHS = [
    [*ids(f"The answer is {word}, and the number is {n}"), EOS, 0]
    for word, n in [("yes", 1), ("no", 123)]
]


@given(st.lists(st.tuples(st.sampled_from(PATHS), st.integers(0, 15)), max_size=6))
def test_earlier_calls_never_change_what_is_allowed(calls):
    fresh = regex()
    guide = fresh.copy()
    processor, forward = GuideLogitsProcessor(guide), FastForward(guide)
    for path, length in calls:
        expected = fresh.copy()
        expected.advance(path[:length])
        instruction = expected.next_instruction()
        is_write = isinstance(instruction, Write)
        legal = instruction.tokens[:1] if is_write else instruction.legal_next_tokens
        assert allowed(processor, path[:length]) == legal
        assert forward(path[:length]) == (instruction.tokens if is_write else [])


@pytest.mark.parametrize(
    "scores",
    [
        np.ones(SIZE + 64, np.float16),
        np.ones((1, 100)),
        torch.ones(SIZE),
        torch.ones(1, SIZE + 64, dtype=torch.bfloat16),
    ],
)
def test_scores_keep_their_kind_and_the_callers_copy_is_untouched(scores):
    masked = GuideLogitsProcessor(regex("a[0-9]"))(torch.tensor(ids("a")), scores)
    assert (type(masked), masked.shape, masked.dtype) == (type(scores), scores.shape, scores.dtype)
    kept = [i for i, score in enumerate(masked.reshape(-1).tolist()) if score == 1]
    assert kept == ids("0123456789")
    assert (scores == 1).all()


@pytest.mark.parametrize("options", [{"do_sample": False}, {"do_sample": True}, {"num_beams": 2}])
def test_each_row_of_a_padded_batch_has_its_own_guide(options):
    torch.manual_seed(0)
    vocab, model = (
        transformers_tokenizer("smollm2"),
        AutoModelForCausalLM.from_pretrained(HUB["smollm2"], dtype=torch.float32),
    )
    cities = ["Paris", "Buenos Aires", "Kuala Lumpur"]
    prompts = [
        f"{intro}I live in {city}. My city as a JSON string: "
        for intro, city in zip(["", "Hello there. ", ""], cities, strict=True)
    ]
    batch = vocab(prompts, padding=True, padding_side="left", return_tensors="pt")
    assert not batch.attention_mask.all()
    processor = BatchLogitsProcessor(Guide.from_json_schema({"enum": cities}, vocab))
    output = model.generate(**batch, logits_processor=[processor], max_new_tokens=12, **options)
    texts = vocab.batch_decode(output[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    answers = [json.loads(text) for text in texts]
    assert set(answers) <= set(cities)
    assert options.get("do_sample") or len(set(answers)) > 1


def test_guides_need_no_torch():
    code = f"""
import sys
sys.modules["torch"] = None
import numpy, transformers
from gateway.guides import Guide, GuideLogitsProcessor
tokenizer = transformers.AutoTokenizer.from_pretrained({str(folder("smollm2"))!r})
guide = Guide.from_regex("a", tokenizer)
print(GuideLogitsProcessor(guide)([], numpy.zeros(100)).argmax())
"""
    assert [int(subprocess.check_output([sys.executable, "-c", code]))] == ids("a")
