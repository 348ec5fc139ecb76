import asyncio
import gc
import tracemalloc

import pytest
from tritonclient.grpc import service_pb2

from gateway.generation.admission import Admission
from gateway.generation.batch import STARTED_AT_ONCE
from gateway.generation.generation import Generation
from gateway.triton.replica import Replica
from tests.support.gateway import events_of, running_gateway
from tests.support.triton import eventually

CHOICES = 3 * STARTED_AT_ONCE
REQUEST = service_pb2.ModelInferRequest


@pytest.mark.slow
async def test_choices_share_their_prompt(triton, script):
    prompt = list(range(100, 40_100))
    played = script(" one two", prompt=prompt, gate_at=1)
    async with running_gateway(triton.address, max_total_tokens=50_000) as gateway:
        tracemalloc.start()
        try:
            body = {"prompt": prompt, "n": CHOICES}
            calling = asyncio.create_task(gateway.post("/v1/completions", json=body))
            await eventually(lambda: gateway.model.fleet.replicas[0].in_flight == CHOICES)
            await asyncio.sleep(1)
            held_bytes, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        # Protobuf keeps its messages outside Python's heap.
        messages = [m for m in gc.get_referents(*gc.get_objects()) if type(m) is REQUEST]
        assert not any(message.ByteSize() > len(prompt) for message in messages)
        assert held_bytes < CHOICES * 4 * len(prompt) / 2
        played.open_gate()
        assert [c["text"] for c in (await calling).json()["choices"]] == [" one two"] * CHOICES


@pytest.mark.parametrize("ending", ["the client leaves", "the gateway stops"])
async def test_a_batch_that_ends_early_does_not_start_the_rest(triton, script, monkeypatch, ending):
    never, started, start = asyncio.Future(), [], Replica.start
    monkeypatch.setattr(Generation, "sending", never)
    monkeypatch.setattr(Replica, "start", lambda *given: started.append(1) or start(*given))
    async with running_gateway(triton.address, max_streams=CHOICES) as gateway:
        played = script(" one", then="hang")
        body = {"requests": [{"inputs": played.prompt}] * CHOICES, "stream": True}
        calling = asyncio.create_task(gateway.post("/generate", json=body))
        await played.received()
        [admission] = [a for a in gc.get_objects() if type(a) is Admission and a.running]
        if ending == "the client leaves":
            calling.cancel()
        else:
            admission.end_all()
            errors = [event["request"] for event in events_of(await calling) if "error" in event]
            assert sorted(errors) == list(range(CHOICES))
        await eventually(lambda: not admission.running)
        never.set_result(None)
        await asyncio.sleep(0.01)
    assert len(started) == STARTED_AT_ONCE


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
