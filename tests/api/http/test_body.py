import asyncio
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.api.http.body import _depth_and_containers
from gateway.tokenizer import Tokenizer


@given(st.integers(60, 68), st.text('[]{}"\\a'))
def test_brackets_in_strings_are_not_nesting(depth, text):
    value = text + "[" * 70
    for level in range(depth):
        value = {text: value} if level % 2 else [text, value]
    assert _depth_and_containers(json.dumps(value).encode()) == (depth, depth)


@pytest.mark.parametrize("declared", [True, False])
async def test_a_body_over_16_mib_is_too_large(gateway, declared):
    async def chunks():
        for _ in range(17):
            yield b" " * 2**20

    reply = await gateway.post("/generate", content=b" " * (2**24 + 1) if declared else chunks())
    assert (reply.status_code, reply.json()["code"]) == (413, "too_large")


async def test_streams_go_on_while_a_long_prompt_is_tokenized(gateway, script, monkeypatch):
    long = script(" late", prompt="word " * 4000)
    begun, may_end, encode = threading.Event(), threading.Event(), Tokenizer.prompt_array

    def held_up(*arguments, **options):
        begun.set()
        assert may_end.wait(10)
        return encode(*arguments, **options)

    monkeypatch.setattr(Tokenizer, "prompt_array", held_up)
    waiting = asyncio.create_task(gateway.generate(long, inputs="word " * 4000))
    await asyncio.to_thread(begun.wait)
    assert (await gateway.generate(script(" early"))).json()["generated_text"] == " early"
    may_end.set()
    assert (await waiting).json()["generated_text"] == " late"
