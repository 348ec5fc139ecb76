"""The scheduler's rules, with no gateway around it."""

import asyncio

import pytest

from gateway.errors import Overloaded
from gateway.request_context import ClientLeft, RequestContext
from gateway.scheduler import Claim, Pool, Scheduler
from tests.support.played_replica import settle


class Bench:
    """One pool, and the order in which claims for it are granted."""

    def __init__(self, limit):
        self.pool, self.scheduler, self.granted = Pool("a seat", limit), Scheduler(), []

    async def claim(self, name, amount=1, priority=0, seconds=60, **options):
        context = RequestContext(key_name=name, key_priority=priority, max_wait_s=seconds)
        claim = Claim(self.scheduler, context)

        async def take():
            await claim.take({self.pool: amount}, **options)
            self.granted.append(claim)

        claim.task = asyncio.create_task(take())
        await settle()
        return claim

    async def order(self):
        """Give each grant back as it comes."""
        for claim in self.granted:
            claim.give_back()
            await settle()
        assert (self.pool.used, self.pool.held_by) == (0, {})
        return "".join(claim.caller for claim in self.granted)


async def test_priority_goes_first_and_equal_callers_take_turns():
    bench = Bench(1)
    for name in "aaaabb":
        await bench.claim(name)
    await bench.claim("U", priority=1)
    assert await bench.order() == "aUababa"


async def test_a_wait_that_times_out_counts_as_a_turn():
    bench = Bench(1)
    await bench.claim("h")
    with pytest.raises(Overloaded, match=r"waited 0\.01 s for a seat"):
        await (await bench.claim("a", seconds=0.01)).task
    for name in "ab":
        await bench.claim(name)
    assert await bench.order() == "hba"


@pytest.mark.parametrize(("priority", "order"), [(0, "hbba"), (1, "habb")])
async def test_a_claim_that_cannot_fit_is_passed_but_not_by_a_lower_priority(priority, order):
    bench = Bench(8)
    await bench.claim("h")
    await bench.claim("a", 8, priority)
    for _ in range(2):
        await bench.claim("b")
    assert await bench.order() == order


@pytest.mark.parametrize("passer", "ab")
async def test_a_large_claim_waits_for_one_round_of_those_that_passed_it_at_most(passer):
    bench = Bench(3)
    await bench.claim("h")
    large = await bench.claim("a", 3)
    for _ in range(20):
        await bench.claim(passer)
    await bench.order()
    assert bench.granted.index(large) == 3


async def test_a_client_that_leaves_or_is_cancelled_just_as_it_is_served_holds_nothing():
    bench, left = Bench(1), asyncio.Future()
    holder, leaver, late = [
        await bench.claim("h"),
        await bench.claim("a", client_left=left),
        await bench.claim("b"),
    ]
    left.set_result(None)
    with pytest.raises(ClientLeft):
        await leaver.task
    holder.give_back()
    late.task.cancel()
    await settle()
    assert await bench.order() == "h"


async def test_passing_a_claim_costs_no_look_at_each_holder_that_came_before_it():
    looked_at = set()

    class Watched(Claim):
        def __getattribute__(self, name):
            looked_at.add(self)
            return super().__getattribute__(name)

    bench = Bench(101)
    for _ in range(100):
        Watched(bench.scheduler).hold({bench.pool: 1})
    looked_at.clear()
    large, small = await bench.claim("a", 2), await bench.claim("b")
    assert (bench.granted, len(looked_at)) == ([small], 1)
    large.task.cancel()
