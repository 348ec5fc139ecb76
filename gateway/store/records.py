"""The two homes of stored responses: the embedded store and Redis, with one interface.

A record has a name, an owner and several values. It expires, and when the store is full, the owner
that has most loses its oldest records. Every method returns None if the store does not answer.
"""

from hashlib import sha256
from itertools import chain

from pydantic import SecretStr

from gateway.config.settings import ServerSettings
from gateway.observability.metrics import RESPONSE_STORE_ERRORS
from gateway.store.embedded import EmbeddedStore, answer_to
from gateway.store.memory import MemoryStore, Places, Record, size_of
from gateway.store.redis_client import PREFIX, RedisClient

# `MemoryStore.put` for Redis. `totals` ranks the owners by their bytes. Each owner is a sorted set
# of its records, as "SIZE NAME", by the time when they expire. A record has its SIZE as a field.
PUT = """
local name, owner, totals = KEYS[1], KEYS[2], KEYS[3]
local size, max_bytes, ttl_ms = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local clock = redis.call('TIME')
local now, total = clock[1] * 1000 + clock[2] / 1000, 0
local function drop(its_owner, entry)
  local its_size, its_name = string.match(entry, '^(%d+) (.*)$')
  redis.call('DEL', its_name)
  redis.call('ZREM', its_owner, entry)
  redis.call('ZINCRBY', totals, -its_size, its_owner)
  total = total - its_size
end
if redis.call('EXISTS', owner) == 0 then redis.call('ZREM', totals, owner) end
redis.call('HSET', name, 'SIZE', size, unpack(ARGV, 4))
redis.call('ZADD', owner, now + ttl_ms, size .. ' ' .. name)
redis.call('ZINCRBY', totals, size, owner)
for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, ttl_ms) end
local owners = redis.call('ZRANGE', totals, 0, -1, 'WITHSCORES')
for n = 1, #owners, 2 do
  if redis.call('EXISTS', owners[n]) == 0 then
    redis.call('ZREM', totals, owners[n])
  else
    total = total + owners[n + 1]
    for _, entry in ipairs(redis.call('ZRANGEBYSCORE', owners[n], 0, now)) do
      drop(owners[n], entry)
    end
  end
end
while total > max_bytes do
  local largest = redis.call('ZRANGE', totals, -1, -1)[1]
  drop(largest, redis.call('ZRANGE', largest, 0, 0)[1])
end
return redis.call('EXISTS', name)
"""
DELETE = """
local name, owner, totals = KEYS[1], KEYS[2], KEYS[3]
local size = redis.call('HGET', name, 'SIZE')
if size and redis.call('ZREM', owner, size .. ' ' .. name) == 1 then
  redis.call('ZINCRBY', totals, -size, owner)
end
return redis.call('DEL', name)
"""


class EmbeddedRecords:
    """Stored responses in the embedded store, for one gateway's workers."""

    def __init__(self, store: EmbeddedStore) -> None:
        self._call = store.call

    async def put(self, owner: str, name: str, record: Record) -> bool | None:
        return await answer_to(self._call(MemoryStore.put, owner, name, record))

    async def size(self, owner: str, places: Places) -> list[int] | None:
        return await answer_to(self._call(MemoryStore.size, owner, places))

    async def get(self, owner: str, places: Places) -> list[bytes] | None:
        return await answer_to(self._call(MemoryStore.get, owner, places))

    async def delete(self, owner: str, name: str) -> bool | None:
        return await answer_to(self._call(MemoryStore.delete, owner, name))


class RedisRecords:
    """Stored responses in Redis or Valkey, for several gateways."""

    def __init__(self, url: SecretStr, settings: ServerSettings) -> None:
        self.client = RedisClient(
            url, "response", RESPONSE_STORE_ERRORS, "responses can be neither stored nor read"
        )
        self._max_bytes = settings.response_store_mib * 2**20
        self._ttl_ms = max(round(settings.response_ttl * 1000), 1)

    async def put(self, owner: str, name: str, record: Record) -> bool | None:
        if (size := size_of(record)) > self._max_bytes:
            return False
        values = size, self._max_bytes, self._ttl_ms, *chain(*record.items())
        return await self._run_script(PUT, owner, name, *values)

    async def size(self, owner: str, places: Places) -> list[int] | None:
        return await self.client.ask([("HSTRLEN", _name_in_redis(owner, n), f) for n, f in places])

    async def get(self, owner: str, places: Places) -> list[bytes] | None:
        values = await self.client.ask([("HGET", _name_in_redis(owner, n), f) for n, f in places])
        return values and [value or b"" for value in values]

    async def delete(self, owner: str, name: str) -> bool | None:
        return await self._run_script(DELETE, owner, name)

    async def _run_script(self, script: str, owner: str, name: str, *values: object) -> bool | None:
        keys = _name_in_redis(owner, name), _name_in_redis(owner, ""), f"{PREFIX}response-bytes"
        answers = await self.client.ask([("EVAL", script, len(keys), *keys, *values)])
        return None if answers is None else bool(answers[0])


Records = EmbeddedRecords | RedisRecords


def _name_in_redis(owner: str, name: str) -> str:
    return f"{PREFIX}response:{sha256(owner.encode()).hexdigest()[:32]}:{name}"
