"""Generations that nobody wants any more end, without harm to Triton."""

import asyncio
import gc
import weakref

import pytest

from tests.support.gateway import running_gateway
from tests.support.tokenizers import ids
from tests.support.triton import eventually

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", ["", " one two"], ids=["before the first token", "later"])
async def test_a_client_that_leaves_stops_its_generations(gateway, script, stream, tokens):
    played = [script(tokens, then="hang") for _ in range(2)]
    body = {"requests": [{"inputs": each.prompt} for each in played], "stream": stream}
    first_tokens = "time_to_first_token_seconds_count"
    expected = await gateway.metric(first_tokens) + (2 if tokens else 0)

    async def tokens_have_arrived():
        return await gateway.metric(first_tokens) == expected

    calling = asyncio.create_task(gateway.post("/generate", json=body))
    for each in played:
        await each.received()
    await eventually(tokens_have_arrived)
    calling.cancel()
    assert [await each.ended() for each in played] == ["stopped", "stopped"]


async def test_the_rpc_is_cancelled_only_if_a_stop_request_does_not_help(
    gateway, script, monkeypatch
):
    monkeypatch.setattr("gateway.triton.rpc.GRACE_AFTER_STOP_S", 0.2)
    played = script(" one two", then="hang", honours_stop_request=False)
    assert (await gateway.generate(played, stop="w")).json()["generated_text"] == " one t"
    assert await played.ended() == "cancelled"


async def test_without_a_stop_input_the_rpc_is_cancelled(triton, script):
    async with running_gateway(triton.address, model="trimmed") as gateway:
        played = script(" one two", then="hang")
        await gateway.generate(played, stop="w")
        assert await played.ended() == "cancelled"


async def test_triton_survives_3000_generations_ended_just_before_their_end(
    triton, gateway, script
):
    await gateway.get("/live")
    tasks, [replica] = asyncio.all_tasks(), gateway.model.fleet.replicas
    # The stop ends inside a token, so only the gateway sees it.
    played = [
        script(ids(" one two three") + ids(" four") * left, then="cut", step_s=step_s)
        for left in (1, 2)
        for step_s in (0, 0.001, 0.003)
    ]
    body = {"requests": [{"inputs": each.prompt} for each in played] * 2, "stop": "thr"}
    for _ in range(250):
        results = (await gateway.post("/generate", json=body)).json()["results"]
        assert [result.get("generated_text") for result in results] == [" one two "] * 12

    await eventually(lambda: len(asyncio.all_tasks()) <= len(tasks) and not replica.in_flight)
    assert not gateway.context.admission.running
    assert triton.process.poll() is None
    endings = {entry.get("ended") for each in played for entry in each.journal()}
    assert endings == {None, "finished", "stopped"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["/generate", "/v1/completions"])
@pytest.mark.parametrize(
    ("tokens", "then"), [(" one", "eos"), (" one", "fail"), ([-7], "eos"), (" one", "hang")]
)
async def test_a_request_is_freed_without_the_cycle_collector(
    gateway, script, route, stream, tokens, then
):
    """Its passes hold up every stream, and until one comes the whole prompt is kept."""
    played = script(tokens, then=then, gate_at=0)
    gc.disable()
    try:
        body = {"prompt": played.prompt, "stream": stream}
        calling = asyncio.create_task(gateway.post(route, json=body))
        await played.received()
        held = [weakref.ref(g.request.prompt_ids) for g in gateway.context.admission.running]
        held += map(weakref.ref, gateway.model.fleet.replicas[0]._rpcs.values())
        assert len(held) >= 2
        played.open_gate()
        if then == "hang":
            calling.cancel()
        await asyncio.wait([calling])
        await eventually(lambda: not any(reference() for reference in held))
    finally:
        gc.enable()
