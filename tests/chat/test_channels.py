"""gpt-oss's messages and channels, from token ids to parts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.stream import Rules, Stream
from tests.chat.families import ARGUMENTS, CALLS
from tests.chat.test_parsers import drawn_split, model_for, prepared, reply, reply_with_no_shortcuts
from tests.support.properties import examples

pytestmark = pytest.mark.slow

NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = "<|channel|>analysis<|message|>Hm, END.", "<|channel|>final<|message|>Yes 🦜"
PREAMBLE = "<|channel|>commentary<|message|>Looking."
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
RECIPIENT_FIRST = f" to=functions.weather<|channel|>analysis<|message|>{ARGUMENTS}"


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([THOUGHT, FINAL], ("Hm, END.", "Yes 🦜", [])),
        ([FINAL], ("", "Yes 🦜", [])),
        ([THOUGHT, CALL], ("Hm, END.", "", CALLS[:1])),
        ([RECIPIENT_FIRST], ("", "", CALLS[:1])),
        ([THOUGHT, PREAMBLE, THOUGHT, CALL], ("Hm, END.Hm, END.", "Looking.", CALLS[:1])),
        ([THOUGHT, "<|channel|>fin"], ("Hm, END.", "", [])),
        (["to no channel"], ("", "to no channel", [])),
    ],
)
def test_messages_are_parted_and_no_stop_matches_in_reasoning_or_headers(
    special, messages, expected
):
    model, text = model_for("gpt_oss", special), NEXT.join(messages)
    stops = ("END", "final", "assistant")
    assert reply(model, model.tokenizer.encode(text), stop=stops) == (*expected, "eos_token")
    rules = prepared(model).extend_rules(Rules(max_new_tokens=999, stop=stops))
    [token] = Stream(model.tokenizer, [5], rules).feed_text(text.encode(), final=True).tokens
    assert token.reasoning == expected[0]
    assert token.text.startswith(expected[1])


def test_ordinary_tokens_that_spell_a_delimiter_are_text():
    model = model_for("gpt_oss", True)
    ids = model.tokenizer.encode(f"{FINAL} <|") + model.tokenizer.encode("end|> ends it")
    assert reply(model, ids)[1] == "Yes 🦜 <|end|> ends it"


@examples(100)
@given(data=st.data())
def test_no_split_into_tokens_changes_the_reply(data):
    model = model_for("gpt_oss", data.draw(st.booleans()))
    fragments = [THOUGHT, FINAL, PREAMBLE, CALL, RECIPIENT_FIRST, NEXT, NEXT, "<|", " ", "END"]
    text = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=6)))
    stop = data.draw(st.sampled_from([[], ["END"]]))
    whole = reply_with_no_shortcuts(model, model.tokenizer.encode(text), stop=stop, streamed=False)
    assert reply(model, drawn_split(data, model, text), stop=stop)[1:] == whole[1:]
