"""One contract for the embedded store and a real Redis, as homes of stored responses."""

import asyncio
from functools import partial

import pytest
from redis.asyncio import Redis

from gateway.config.settings import Settings
from gateway.observability.metrics import REGISTRY
from gateway.store.stores import Stores
from tests.support.teams import free_port, running_redis
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

FIFTH = {"a": b"x" * 200_000, "b": b"y"}  # Five of these fit in 1 MiB.


@pytest.fixture(params=["embedded", "redis"])
async def open_store(request):
    async with running_redis(port := free_port()):
        where = "embedded" if request.param == "embedded" else f"redis://127.0.0.1:{port}"
        yield lambda **more: Stores(Settings(response_store=where, **more), None)


async def kept(records, owner, count):
    return [n for n in range(count) if await records.get(owner, [(str(n), "b")]) == [b"y"]]


async def test_a_record_is_only_its_owners_until_it_is_deleted(open_store):
    async with (stores := open_store()).running():
        records, places = stores.responses, [("r", "b"), ("other", "a")]
        assert await records.put("team", "r", FIFTH)
        assert await records.get("team", places) == [b"y", b""]
        assert await records.size("team", places) == [1, 0]
        assert await records.get("", places) == [b"", b""]
        assert [await records.delete(owner, "r") for owner in ("", "team", "team")] == [0, 1, 0]
        assert await records.get("team", places) == [b"", b""]


async def test_in_a_full_store_the_owner_with_most_loses_its_oldest(open_store):
    async with (stores := open_store(response_store_mib=1)).running():
        records = stores.responses
        for owner, count in ("modest", 2), ("hog", 9):
            for number in range(count):
                assert await records.put(owner, str(number), FIFTH)
        assert await records.put("hog", "huge", {"a": b"x" * 2**20}) is False
        assert await kept(records, "modest", 2) == [0, 1]
        assert await kept(records, "hog", 9) == [6, 7, 8]


async def test_records_expire_and_their_room_is_free_again(open_store):
    async with (stores := open_store(response_store_mib=1, response_ttl=0.5)).running():

        async def is_gone(owner):
            return not await kept(stores.responses, owner, 5)

        for owner in "first", "second", "first":
            for number in range(5):
                await stores.responses.put(owner, str(number), FIFTH)
            assert await kept(stores.responses, owner, 5) == list(range(5))
            await eventually(partial(is_gone, owner))


async def test_a_deleted_records_room_is_free_again(open_store):
    async with (stores := open_store(response_store_mib=1)).running():
        records = stores.responses
        await records.put("team", "0", FIFTH)
        for number in range(1, 9):
            assert await records.put("team", str(number), FIFTH)
            assert await records.delete("team", str(number))
        assert await kept(records, "team", 9) == [0]


def in_redis(port):
    return Stores(Settings(response_store=f"redis://127.0.0.1:{port}"), None)


async def test_a_burst_of_records_takes_one_round_trip_so_no_other_owner_waits_behind_it():
    def round_trips():
        return REGISTRY.get_sample_value("gateway_store_seconds_count", {"store": "response"})

    async with running_redis(port := free_port()), (stores := in_redis(port)).running():
        before, put = round_trips(), stores.responses.put
        assert all(await asyncio.gather(*(put("a", str(n), {"b": b"y"}) for n in range(200))))
        assert round_trips() - before == 1


async def test_a_redis_that_refuses_is_logged_with_its_reason_and_not_the_command(caplog):
    async with running_redis(port := free_port()), (stores := in_redis(port)).running():
        async with Redis(host="127.0.0.1", port=port) as redis:
            await redis.execute_command("ACL", "SETUSER", "default", "-eval")
        assert await stores.responses.put("a", "r", {"b": b"y"}) is None
    assert ("no permissions" in caplog.text, "KEYS" in caplog.text) == (True, False)
