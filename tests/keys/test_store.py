"""Per-minute limits that gateways share through a real Redis."""

import asyncio
import logging
import signal

import pytest

from gateway.keys import store
from tests.support.teams import free_port, key, running_redis, teams_of
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

COUNT = " one two three"


async def statuses(script, *clients):
    replies = await asyncio.gather(*(client.generate(script(COUNT)) for client in clients))
    return sorted(reply.status_code for reply in replies)


async def test_two_gateways_share_one_quota(triton, script):
    port, keys = free_port(), [key("a", requests_per_minute=5), key("b", tokens_per_minute=10)]
    async with (
        running_redis(port),
        teams_of(triton, *keys, limits_store=f"redis://127.0.0.1:{port}") as (a_here, b_here),
        teams_of(triton, *keys, limits_store=f"valkey://127.0.0.1:{port}/0") as (a_there, b_there),
    ):
        assert await statuses(script, *[a_here, a_there] * 10) == [200] * 5 + [429] * 15
        assert await statuses(script, b_here, b_here) == [200, 200]

        async def is_refused_there():  # A bad request tests the quota, and uses no tokens.
            return (await b_there.post("/generate", json={})).status_code == 429

        await eventually(is_refused_there, 30)


@pytest.mark.parametrize("fault", ["killed", "frozen"])
async def test_requests_go_on_while_the_store_is_down(triton, script, caplog, monkeypatch, fault):
    caplog.set_level(logging.INFO, "gateway.keys")
    monkeypatch.setattr(store, "SKIPPED_FOR_S", 0.2)
    port, limited = free_port(), key("a", requests_per_minute=1, tokens_per_minute=1000)
    url = f"redis://127.0.0.1:{port}"
    async with teams_of(triton, limited, limits_store=url) as [team]:

        async def is_enforced():
            return await statuses(script, team) == [429]

        async with running_redis(port) as redis:
            await eventually(is_enforced)
            errors = await team.metric("limits_store_errors_total")
            redis.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            try:
                assert await statuses(script, *[team] * 20) == [200] * 20
                events = await team.events(script(" one" * 100), max_tokens=200)
            finally:
                redis.send_signal(signal.SIGCONT)
            assert events[-1]["details"]["finish_reason"] == "eos_token"
            assert await team.metric("limits_store_errors_total") > errors + 20
            assert caplog.text.count("The limits store is down") == 2  # It was at the start too.
        async with running_redis(port):
            await eventually(is_enforced)
        assert "up again" in caplog.text.rpartition("store is down")[2]


async def test_a_burst_on_a_healthy_store_is_not_taken_for_a_failure(monkeypatch):
    monkeypatch.setattr(store, "CONNECTIONS", 1)
    limits, done = store.LimitsStore(None), []

    async def slowly(_):
        await asyncio.sleep(store.TIMEOUT_S / 10)
        done.append(True)

    await asyncio.gather(*(limits.use(slowly) for _ in range(15)))
    assert len(done) == 15


async def test_a_wrong_password_is_logged_without_its_value(triton, script, caplog):
    url = f"redis://user:a-password@127.0.0.1:{(port := free_port())}"
    async with (
        running_redis(port),
        teams_of(triton, key("a", requests_per_minute=1), limits_store=url) as [team],
    ):
        assert await statuses(script, team, team) == [200, 200]
    assert "invalid username-password pair" in caplog.text
    assert "a-password" not in caplog.text
