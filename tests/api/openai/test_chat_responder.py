from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.api.openai.chat_params import ChatParams
from gateway.api.openai.chat_responder import ChatRenderer
from gateway.generation.chat import ChatGeneration
from gateway.request import Request, Rules
from tests.chat.families import BOTH
from tests.chat.test_parsers import model_for, prepared, steps_of

pytestmark = pytest.mark.slow


def joined(messages, last_choice):
    calls = [call["function"] for message in messages for call in message.get("tool_calls", [])]
    texts = (
        "".join(m.get(key) or "" for m in messages) for key in ("reasoning_content", "content")
    )
    return *texts, calls, last_choice["finish_reason"]


@given(st.sampled_from(list(BOTH)), st.data(), st.integers(1, 150))
def test_a_streamed_message_joins_to_the_unstreamed_one(parser, data, limit):
    fragments = st.sampled_from(
        [BOTH[parser], BOTH[parser][:40], "<think>", "</think>", "Hm", "\n"]
    )
    model, text = model_for(parser), "".join(data.draw(st.lists(fragments, max_size=5)))
    chat = prepared(model)
    steps = list(steps_of(model, chat, model.tokenizer.encode(text), max_tokens=limit))
    chunks = []
    for streamed in (True, False):
        rules = Rules(max_new_tokens=limit)
        request = Request(prompt_ids=(5,), prompt_text=None, rules=rules, streamed=streamed)
        with patch("gateway.generation.generation.Leg") as leg:  # The steps replace a backend.
            generation = ChatGeneration(model, request, chat)
        generation.start(lambda *_: None)
        _, deliver = leg.return_value.start.call_args.args
        choice = ChatRenderer(0, generation, ChatParams(messages=[{}]))
        for step in steps:
            deliver(step.tokens, step.ending)
            chunks += choice.chunks(step.tokens, step.ending) if streamed else []
    whole = choice.whole([token for step in steps for token in step.tokens], steps[-1].ending)
    *_, calls, reason = result = joined([whole["message"]], whole)
    assert joined([chunk["delta"] for chunk in chunks], chunks[-1]) == result
    assert reason == "length" or (reason == "tool_calls") == bool(calls)
