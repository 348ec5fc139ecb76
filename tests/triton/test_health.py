"""Replicas that say they are ready, but fail or freeze."""

import asyncio
import signal
from contextlib import ExitStack

import pytest

from gateway.cpu.server import running_triton
from gateway.errors import EngineDead
from gateway.triton.circuit_breaker import CircuitBreaker
from gateway.triton.replica import CANARY_PROMPT
from tests.generation.test_failover import ready, starts
from tests.support.gateway import running_gateway
from tests.support.triton import Repository, eventually

DEAD = "Error generating stream: EngineCore encountered an issue. See stack trace (above)."


@pytest.fixture
def pair(own_repository):
    with running_triton(own_repository.models) as one, running_triton(own_repository.models) as two:
        yield [one, two]


async def statuses(gateway, played, count, **fields):
    return [(await gateway.generate(played, **fields)).status_code for _ in range(count)]


@pytest.mark.parametrize(("error", "failures"), [("CUDA error", 3), (DEAD, 1)])
async def test_a_failing_replica_is_set_aside_until_it_recovers(
    own_repository, pair, error, failures
):
    played = own_repository.script(" hi")
    async with running_gateway([t.address for t in pair]) as gateway:
        await ready(gateway, 2)
        mend = own_repository.break_replica(pair[0], error)
        assert (await statuses(gateway, played, 60)).count(200) == 60 - failures
        await ready(gateway, 1)
        mend()
        await ready(gateway, 2)
        assert await statuses(gateway, played, 2) == [200, 200]
    assert len({entry["pid"] for entry in starts(played)[-2:]}) == 2


@pytest.mark.parametrize("error", ["CUDA error", DEAD])
async def test_health_fails_while_the_only_engine_is_dead(own_repository, error):
    played = own_repository.script(" hi")
    with running_triton(own_repository.models) as triton:
        async with running_gateway(triton.address) as gateway:
            mend = own_repository.break_replica(triton, error)
            assert await statuses(gateway, played, 3) == [503 if error == DEAD else 502] * 3
            await eventually(gateway.is_unhealthy)
            assert "fails every request" in (await gateway.get("/health")).text
            assert (await gateway.get("/v2/models/ensemble/ready")).status_code == 503
            mend()
            await eventually(gateway.is_healthy)


@pytest.mark.parametrize("error", ["maximum context length is 8 tokens", "odd input", DEAD])
async def test_one_callers_failing_requests_take_no_replica_away(own_repository, pair, error):
    poison, good = own_repository.script([], then="fail", error=error), own_repository.script(" hi")
    async with running_gateway([t.address for t in pair]) as gateway:
        await ready(gateway, 2)
        for _ in range(10):
            assert 200 not in await statuses(gateway, poison, 3)
            assert await statuses(gateway, good, 1) == [200]
        await ready(gateway, 2)
    assert len(starts(poison)) == 30  # None was passed on to a second replica.


async def test_a_replica_that_is_only_busy_stays_ready(own_repository, monkeypatch):
    monkeypatch.setattr("gateway.triton.replica.LEAST_OWN_TIMEOUT_S", 1)
    own_repository.script([], prompt=CANARY_PROMPT, then="hang")
    slow = own_repository.script(" a" * 30, step_s=0.15)
    with running_triton(own_repository.models) as triton:
        async with running_gateway(triton.address, token_timeout=1) as gateway:
            queued = own_repository.script([], then="hang")
            running = asyncio.create_task(gateway.generate(slow))
            assert await statuses(gateway, queued, 1) == [504]
            while not running.done():
                assert await gateway.is_healthy()
            # Once nothing else responds, a canary that hangs does set the replica aside.
            assert await statuses(gateway, queued, 1) == [504]
            await eventually(gateway.is_unhealthy)


async def test_canaries_back_off_and_survive_an_exception(monkeypatch):
    waits, results = [], [EngineDead("dead")] * 6 + [None]

    async def canary():
        return results.pop(0) if waits else 1 / 0

    async def sleep(seconds):
        waits.append(seconds)

    breaker = CircuitBreaker("replica", canary)
    with monkeypatch.context() as patch:
        patch.setattr("gateway.triton.circuit_breaker.asyncio.sleep", sleep)
        breaker.record(EngineDead("dead"))
        await asyncio.wait([breaker._canaries])
    assert (waits, breaker.state) == ([1, 2, 4, 8, 16, 30, 30], "healthy")


async def test_requests_with_no_token_yet_leave_a_frozen_replica(own_repository, pair, monkeypatch):
    monkeypatch.setattr("gateway.triton.client.TIMEOUT_S", 2)
    played = own_repository.script(" hi")
    async with running_gateway([t.address for t in pair]) as gateway:
        await ready(gateway, 2)
        retries = await gateway.metric("retries_total")
        pair[0].process.send_signal(signal.SIGSTOP)
        replies = await asyncio.gather(*(gateway.generate(played) for _ in range(4)))
        pair[0].process.kill()
        assert [reply.json()["generated_text"] for reply in replies] == [" hi"] * 4
        assert await gateway.metric("retries_total") > retries


async def test_a_request_that_times_out_before_its_first_token_tries_one_more_replica(
    own_repository, pair
):
    once = own_repository.script([], then="hang", afterwards={"tokens": [5], "then": None})
    always = own_repository.script([], then="hang")
    async with running_gateway([t.address for t in pair], token_timeout=2) as gateway:
        await ready(gateway, 2)
        replies = await asyncio.gather(gateway.generate(once), gateway.generate(always))
    assert [reply.status_code for reply in replies] == [200, 504]


async def test_in_a_fleet_of_two_releases_a_request_goes_where_it_can_be_served(
    own_repository, tmp_path_factory
):
    old = Repository(tmp_path_factory.mktemp("old"))
    old.add("tensorrt_llm", "v0.17.0")
    played = own_repository.script("a")
    with ExitStack() as stack:
        tritons = [stack.enter_context(running_triton(r.models)) for r in (old, own_repository)]
        async with running_gateway([t.address for t in tritons]) as gateway:
            await ready(gateway, 2)
            for _ in range(3):
                guided = await statuses(gateway, played, 2, grammar={"type": "regex", "value": "a"})
                assert guided == [200, 200]
                assert "grammar" in (await gateway.get("/info")).json()["models"][0]["abilities"]
                await gateway.generate(played)
            # While the only able replica is being tested after a caller's errors, it is still used.
            own_repository.script([], prompt=CANARY_PROMPT, then="hang")
            failing = own_repository.script([], then="fail")
            guide = {"type": "regex", "value": "a"}
            assert await statuses(gateway, failing, 3, grammar=guide) == [502] * 3
            assert await statuses(gateway, played, 1, grammar=guide) == [200]
