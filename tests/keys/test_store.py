"""Limits that a gateway's workers share by themselves, and gateways through a real Redis."""

import asyncio
import logging
import signal

import pytest
from pydantic import SecretStr

from gateway.observability.metrics import REGISTRY
from gateway.store import redis_client
from gateway.store.redis_counts import RedisCounts
from tests.support.gateway import workers_of
from tests.support.teams import (
    as_team,
    config_text,
    free_port,
    key,
    on_worker,
    running_redis,
    serving_file,
    teams_of,
)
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


async def test_three_workers_share_a_keys_limits_and_one_that_dies_gives_its_streams_back(
    triton, script, tmp_path
):
    keys = [
        f"name = '{name}'\nkey = '{name}-secret'\n{limit} = 2"
        for name, limit in zip(
            "rst", ["requests_per_minute", "max_streams", "tokens_per_minute"], strict=True
        )
    ]
    (file := tmp_path / "gateway.toml").write_text(config_text(triton, keys=keys))
    async with serving_file(file, "--workers", 3) as (served, gateway):
        workers = list(await eventually(lambda: len(w := workers_of(served)) == 3 and w))

        async def status(name, worker):
            async with as_team(gateway, name) as team, on_worker(served, worker):
                return (await team.generate(script(COUNT))).status_code

        assert [await status("r", worker) for worker in workers] == [200, 200, 429]
        assert [await status("t", worker) for worker in workers] == [200, 429, 429]
        async with as_team(gateway, "s") as team:
            streams = []
            for worker in workers[:2]:
                async with on_worker(served, worker):
                    streams.append(team.follow(script(" one", then="hang")))
                    await streams[-1].reaches(1)
            assert await status("s", workers[2]) == 429
            workers[0].kill()
            await asyncio.gather(streams[0].task, return_exceptions=True)
            await served.says("is being replaced")
            assert await status("s", workers[2]) == 200
            streams[1].task.cancel()


@pytest.mark.parametrize("fault", ["killed", "frozen"])
async def test_the_gateway_goes_by_its_own_counts_while_redis_is_down(
    triton, script, caplog, monkeypatch, fault
):
    caplog.set_level(logging.INFO, "gateway.store")
    monkeypatch.setattr(redis_client, "SKIPPED_FOR_S", 0.2)
    monkeypatch.setattr(redis_client, "TIMEOUT_S", 0.7)
    port, limited = free_port(), key("a", requests_per_minute=5, tokens_per_minute=1000)
    async with (
        running_redis(port) as redis,
        teams_of(triton, limited, limits_store=f"redis://127.0.0.1:{port}") as [team],
    ):
        assert await statuses(script, team, team) == [200, 200]
        errors = await team.metric("limits_store_errors_total")
        redis.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        try:
            events = await team.events(script(" one" * 100), max_tokens=200)
            assert await statuses(script, *[team] * 5) == [200] * 2 + [429] * 3
            await eventually(lambda: "The limits store is down" in caplog.text)
        finally:
            redis.kill()
        assert events[-1]["details"]["finish_reason"] == "eos_token"
        assert await team.metric("limits_store_errors_total") > errors

        async def is_counted_afresh():
            return await statuses(script, team) == [200]

        async with running_redis(port):
            await eventually(is_counted_afresh)
        assert "up again" in caplog.text.rpartition("store is down")[2]


async def test_a_burst_costs_a_slow_redis_two_round_trips():
    def round_trips():
        return REGISTRY.get_sample_value("gateway_store_seconds_count", {"store": "limits"})

    async with running_redis(port := free_port()):
        counts = RedisCounts(SecretStr(f"redis://127.0.0.1:{port}"))
        before = round_trips()
        counts.add({"a": 1})
        await asyncio.sleep(0)
        windows = await asyncio.gather(*(counts.add_and_read({"a": 1}, 30) for _ in range(200)))
        await counts.client.aclose()
    assert [window.used for [window] in windows] == list(range(2, 202))
    assert round_trips() - before == 2
    assert all(30 < window.seconds_left <= 60 for [window] in windows)


async def test_a_wrong_password_is_logged_without_its_value(triton, script, caplog):
    url = f"redis://user:a-password@127.0.0.1:{(port := free_port())}"
    async with (
        running_redis(port),
        teams_of(triton, key("a", requests_per_minute=1), limits_store=url) as [team],
    ):
        assert await statuses(script, team, team) == [200, 429]
    assert "invalid username-password pair" in caplog.text
    assert "a-password" not in caplog.text
