import asyncio
from contextlib import AsyncExitStack

import pytest

from gateway.api.common import unstreamed_reply
from tests.support.gateway import running_gateway
from tests.support.sockets import connection_to, post
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

MIB = 2**20


@pytest.fixture
async def gateway(triton):
    async with running_gateway(triton.address, body_budget_mib=32) as gateway:
        yield gateway


async def status_of(gateway, script, mib, chunked=False):
    async def pieces():
        yield body

    body = b'{"inputs": %a}%b' % (script(" hi").prompt, b" " * int(mib * MIB))
    reply = await gateway.post("/generate", content=pieces() if chunked else body)
    return reply.status_code


async def comes_to(status, *arguments):
    async def has_it():
        return await status_of(*arguments) == status

    await eventually(has_it)


async def test_bytes_that_are_only_announced_hold_nothing(gateway, script):
    async with AsyncExitStack() as stack:
        for _ in range(10):
            await stack.enter_async_context(connection_to(gateway, post({}, missing=15 * MIB)))
        assert await status_of(gateway, script, 15) == 200


async def test_slow_senders_hold_the_budget_only_against_large_bodies(gateway, script):
    budget, left = gateway.context.bodies.budget, 32 * MIB
    async with AsyncExitStack() as stack:
        for size in (15 * MIB, 8 * MIB, 4 * MIB):
            unfinished = post({}, missing=size + 1) + b" " * size
            await stack.enter_async_context(connection_to(gateway, unfinished))
            left -= size
            await eventually(lambda left=left: budget.pool.room_for(None) < left + MIB)
        assert await status_of(gateway, script, 3) == 429
        assert await status_of(gateway, script, 3, chunked=True) == 429
        assert await status_of(gateway, script, 2) == 200
    await comes_to(200, gateway, script, 15.9)


async def test_a_body_counts_until_its_reply_ends(gateway, script):
    played = script(" one two", gate_at=1)
    body = b'{"inputs": %a}%b' % (played.prompt, b" " * 10 * MIB)
    calling = asyncio.create_task(gateway.post("/generate", content=body))
    await played.received()
    assert await status_of(gateway, script, 15) == 429
    played.open_gate()
    assert (await calling).is_success
    assert await status_of(gateway, script, 15) == 200


async def test_an_unstreamed_reply_has_a_limit_and_a_stream_has_none(gateway, script, monkeypatch):
    monkeypatch.setattr(unstreamed_reply, "MAX_VALUES", 1000)
    body = {"prompt": script(" one" * 600, burst=50).prompt, "max_tokens": 700}
    assert (await gateway.post("/v1/completions", json=body)).is_success
    refused = await gateway.post("/v1/completions", json=body | {"n": 2})
    assert (refused.status_code, "Stream it" in refused.text) == (413, True)
    streamed = await gateway.post("/v1/completions", json=body | {"n": 2, "stream": True})
    assert streamed.text.count('"finish_reason":"stop"') == 2


async def test_a_long_unstreamed_reply_needs_room_in_the_budget(gateway, script, monkeypatch):
    pool, played = gateway.context.bodies.budget.pool, script(" one" * 5000, burst=500)
    monkeypatch.setattr(pool, "limit", 1000)
    assert (await gateway.generate(played, max_tokens=4000)).is_success
    assert "no memory" in (await gateway.generate(played, max_tokens=5000)).text
    monkeypatch.undo()
    reply = await gateway.generate(played, max_tokens=5000, details=True)
    assert len(reply.json()["details"]["tokens"]) == 5000
    assert pool.used == 0


async def test_a_reply_of_many_choices_counts_until_its_client_has_read_it(gateway, script):
    pool, played = gateway.context.bodies.budget.pool, script(" one" * 3000, burst=500)
    body = {"requests": [{}] * 32, "inputs": played.prompt, "max_tokens": 3000, "details": True}
    async with connection_to(gateway, post(body)):
        await played.received()
        await eventually(lambda: not gateway.context.admission.running)
        assert pool.used > MIB
    await eventually(lambda: pool.used == 0)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/tokenize", {"inputs": "1" * 60_000}),
        ("/v1/completions", {"prompt": " information" * 2000, "n": 32, "echo": True}),
    ],
)
async def test_a_short_bodys_long_reply_needs_room_too(gateway, monkeypatch, route, body):
    assert (await gateway.post(route, json=body)).is_success
    monkeypatch.setattr(pool := gateway.context.bodies.budget.pool, "limit", 1000)
    refused = await gateway.post(route, json=body)
    assert (refused.status_code, "no memory" in refused.text, pool.used) == (429, True, 0)
