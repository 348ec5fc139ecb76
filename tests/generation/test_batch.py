import asyncio
import sys
import threading
import tracemalloc

import pytest

from gateway.generation.batch import STARTED_AT_ONCE
from gateway.tokenizer import Tokenizer
from gateway.triton.replica import Replica
from tests.support.gateway import running_gateway
from tests.support.triton import eventually

CHOICES = 3 * STARTED_AT_ONCE


@pytest.mark.slow
async def test_choices_share_their_prompt(triton, script, monkeypatch):
    def start_noting_message(replica, encoded, *rest):
        messages.append(encoded.request)
        return start(replica, encoded, *rest)

    messages, start = [], Replica.start
    monkeypatch.setattr(Replica, "start", start_noting_message)
    prompt = list(range(100, 40_100))
    played = script(" one two", prompt=prompt, gate_at=1)
    async with running_gateway(triton.address, max_total_tokens=50_000) as gateway:
        tracemalloc.start()
        try:
            body = {"prompt": prompt, "n": CHOICES}
            calling = asyncio.create_task(gateway.post("/v1/completions", json=body))
            await eventually(lambda: len(played.journal()) == CHOICES)
            held_bytes, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        # Protobuf keeps its messages outside Python's heap, so count who else refers to them.
        unused = [object()]
        assert set(map(sys.getrefcount, messages)) == set(map(sys.getrefcount, unused))
        assert held_bytes < CHOICES * 4 * len(prompt) / 2
        played.open_gate()
        assert [c["text"] for c in (await calling).json()["choices"]] == [" one two"] * CHOICES


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/completions", {"echo": True, "n": 200}),
        ("/generate", {"return_full_text": True, "requests": [{}] * 200}),
    ],
)
async def test_a_reply_may_not_repeat_a_long_prompt_without_limit(gateway, route, fields):
    reply = await gateway.post(route, json={"prompt": "-" * 100_000, "max_tokens": 1} | fields)
    assert "would repeat" in reply.text
    assert reply.is_client_error


async def test_many_bad_words_are_not_tokenized_on_the_event_loop(gateway, script, monkeypatch):
    def encode_noting_thread(tokenizer, text):
        threads.add(threading.current_thread())
        return encode(tokenizer, text)

    threads, encode = set(), Tokenizer.encode
    body = {"prompt": script(" one").prompt, "n": 2, "bad_words": [f"word{n}" for n in range(64)]}
    monkeypatch.setattr(Tokenizer, "encode", encode_noting_thread)
    assert (await gateway.post("/v1/completions", json=body)).is_success
    assert threads
    assert threading.current_thread() not in threads
