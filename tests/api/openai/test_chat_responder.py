import asyncio

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gateway.api.common.responder import Result
from gateway.api.openai.chat_params import ChatParams
from gateway.api.openai.chat_responder import ChatRenderer
from gateway.grammar.checker import Prepared
from gateway.triton.chunks import IdChunk
from tests.chat.families import BOTH
from tests.chat.test_parsers import model_for, prepared
from tests.support.played_replica import with_played_replicas

pytestmark = pytest.mark.slow


class NoRepairs:
    """A grammar checker for which every whole call fits, and no other can be repaired."""

    async def prepare(self, *_):
        return Prepared(error="it is off")

    async def output_error(self, *_):
        return None


async def reply(model, text, limit, *, stream):
    """What a client gets when the model writes a text, as (reasoning, content, calls, reason)."""
    rpcs, updates, result = [], [], Result()
    params = ChatParams(messages=[{}], max_tokens=limit, stream=stream)
    generation = params.chat_generation(with_played_replicas(model, rpcs), prepared(model))
    await generation.prepare(NoRepairs())
    running = asyncio.create_task(generation.run(updates.append))
    await asyncio.sleep(0)
    for token_ids in [*([i] for i in model.tokenizer.encode(text)), []]:
        if rpcs[0].is_open:
            rpcs[0].respond(IdChunk(token_ids, final=not token_ids))
    updates.append(await running)
    renderer = ChatRenderer(0, generation, generation.request, params)
    if stream:
        choices = [choice for update in updates for choice in renderer.chunks(update)]
    else:
        for update in updates:
            result.add(update)
        choices = [renderer.whole(result)]
    messages = [choice.get("delta", choice.get("message")) for choice in choices]
    calls = [call["function"] for message in messages for call in message.get("tool_calls", [])]
    texts = ("".join(m.get(k) or "" for m in messages) for k in ("reasoning_content", "content"))
    return *texts, calls, choices[-1]["finish_reason"]


FRAGMENTS = st.sampled_from(["CALLS", "HALF A CALL", "<think>", "</think>", "Hm", "\n"])


@example("hermes", ["<think>", "CALLS"], 150)
@given(st.sampled_from(list(BOTH)), st.lists(FRAGMENTS, max_size=5), st.integers(1, 150))
def test_a_streamed_message_joins_to_the_unstreamed_one(parser, fragments, limit):
    """There is one difference. If reasoning is never closed and ends in calls, a stream has sent
    their text as reasoning before it can know that, and an unstreamed reply leaves it out.
    """
    written = {"CALLS": BOTH[parser], "HALF A CALL": BOTH[parser][:40]}
    model, text = model_for(parser), "".join(written.get(each, each) for each in fragments)
    streamed_reasoning, *streamed = asyncio.run(reply(model, text, limit, stream=True))
    reasoning, *whole = asyncio.run(reply(model, text, limit, stream=False))
    assert streamed == whole
    _, calls, reason = whole
    assert reason == "length" or (reason == "tool_calls") == bool(calls)
    if calls and "</think>" not in text.rpartition("<think>")[2] and "<think>" in text:
        assert streamed_reasoning.startswith(reasoning)
    else:
        assert streamed_reasoning == reasoning
