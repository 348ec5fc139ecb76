import asyncio
import gzip
import json
import threading
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.api.common.body import LONG_AT_ONCE, LONG_BYTES, check_json_limits
from gateway.errors import InvalidRequest
from gateway.tokenizer import Tokenizer
from tests.support.gateway import running_gateway
from tests.support.sockets import connection_to, post
from tests.support.teams import as_team, key
from tests.support.triton import eventually


@given(st.integers(60, 68), st.text('[]{}"\\a'))
def test_brackets_in_strings_are_not_nesting(depth, text):
    value = text + "[" * 70
    for level in range(depth):
        value = {text: value} if level % 2 else [text, value]
    with pytest.raises(InvalidRequest, match="nested") if depth > 64 else nullcontext():
        check_json_limits(json.dumps(value).encode())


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


async def test_a_compressed_body_is_refused_by_its_header(gateway):
    body, headers = gzip.compress(b'{"inputs": "a"}'), {"content-encoding": "gzip"}
    reply = await gateway.post("/generate", content=body, headers=headers)
    assert reply.status_code == 422
    assert "Content-Encoding 'gzip'" in reply.json()["error"]


async def test_prompts_of_clients_that_left_are_neither_tokenized_nor_sent(
    gateway, script, monkeypatch
):
    begun, may_end, encode = [], threading.Event(), Tokenizer.prompt_array

    def held_up(*arguments, **options):
        begun.append(arguments)
        assert may_end.wait(60)
        return encode(*arguments, **options)

    left, live = script(" left", prompt="Left"), script(" live", prompt="Live")
    monkeypatch.setattr(Tokenizer, "prompt_array", held_up)
    batch = {"requests": [{"inputs": "Left"}] * 3}
    for number in range(12):
        async with connection_to(gateway, post(batch, missing=LONG_BYTES) + b" " * LONG_BYTES):
            await eventually(lambda number=number: len(begun) > min(number, LONG_AT_ONCE - 1))
            await asyncio.sleep(0.05)
    await asyncio.sleep(0.1)
    may_end.set()
    reply = await gateway.post("/generate", content=b'{"inputs": "Live"}' + b" " * LONG_BYTES)
    assert reply.json()["generated_text"] == " live"
    assert (len(begun), left.journal(), bool(live.journal())) == (LONG_AT_ONCE + 1, [], True)


async def test_a_key_that_goes_first_gets_the_next_thread(triton, monkeypatch):
    begun, turns, locate = [], threading.Semaphore(0), Tokenizer.locate

    def held_up(tokenizer, text, **options):
        begun.append(text)
        assert turns.acquire(timeout=60)
        return locate(tokenizer, text, **options)

    def tokenize(team, text):
        body = json.dumps({"inputs": text}) + " " * LONG_BYTES
        return asyncio.create_task(team.post("/tokenize", content=body))

    monkeypatch.setattr(Tokenizer, "locate", held_up)
    async with running_gateway(triton.address, keys=[key("a"), key("u", priority=1)]) as gateway:
        queued = gateway.context.bodies._scheduler._queued_by
        async with as_team(gateway, "a") as team, as_team(gateway, "u") as urgent:
            calls = [tokenize(team, "busy") for _ in range(8)]
            await eventually(lambda: queued.total() == 8 - LONG_AT_ONCE)
            calls.append(tokenize(urgent, "urgent"))
            await eventually(lambda: queued["u"])
            turns.release()
            await eventually(lambda: len(begun) > LONG_AT_ONCE)
            turns.release(len(calls))
            assert all(reply.is_success for reply in await asyncio.gather(*calls))
    assert begun.index("urgent") == LONG_AT_ONCE
