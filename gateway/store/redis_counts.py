"""Per-minute counters in Redis or Valkey, which several gateways share."""

import asyncio
from collections.abc import Mapping
from functools import partial
from itertools import islice
from typing import Any

from pydantic import SecretStr
from redis.asyncio import Redis

from gateway.observability.metrics import LIMITS_STORE_ERRORS
from gateway.store.memory import WINDOW_S, Window
from gateway.store.redis_client import PREFIX, RedisClient

# Adds each amount to its counter, and returns their values and their milliseconds left.
ADD = f"""
local windows = {{}}
for n, name in ipairs(KEYS) do
  redis.call('SET', name, 0, 'NX', 'EX', {WINDOW_S})
  windows[n] = {{redis.call('INCRBY', name, ARGV[n]), redis.call('PTTL', name)}}
end
return windows
"""

Addition = tuple[Mapping[str, int], asyncio.Future[list[Window] | None]]


class RedisCounts:
    """Sends all waiting additions in one call, so that none waits for over two round trips."""

    def __init__(self, url: SecretStr) -> None:
        self.client = RedisClient(
            url, "limits", LIMITS_STORE_ERRORS, "each gateway goes by its own counts"
        )
        self._unsent: list[Addition] = []
        self._sending: asyncio.Task[None] | None = None

    def add(self, amounts: Mapping[str, int]) -> asyncio.Future[list[Window] | None]:
        """Add to counters in the background. The result need not be awaited."""
        self._unsent.append((amounts, result := asyncio.Future[list[Window] | None]()))
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(self._send())
        return result

    async def add_and_read(self, amounts: Mapping[str, int], seconds: float) -> list[Window] | None:
        """The counters after an addition, or None if Redis has not answered in this time."""
        if (await asyncio.wait([result := self.add(amounts)], timeout=seconds))[0]:
            return result.result()
        self.client.errors.inc()
        return None

    async def aclose(self) -> None:
        """Send the additions that are still waiting, and disconnect."""
        if self._sending:
            await self._sending
        await self.client.redis.aclose()

    async def _send(self) -> None:
        while self._unsent:
            additions, self._unsent = self._unsent, []
            answer = await self.client.use(partial(_add_all, additions))
            windows = (Window(used, ms_left / 1000) for used, ms_left in answer or ())
            for amounts, result in additions:
                result.set_result(list(islice(windows, len(amounts))) or None)


async def _add_all(additions: list[Addition], redis: Redis) -> Any:
    names = [f"{PREFIX}count:{name}" for amounts, _ in additions for name in amounts]
    values = [amount for amounts, _ in additions for amount in amounts.values()]
    return await redis.execute_command("EVAL", ADD, len(names), *names, *values)  # type: ignore[no-untyped-call]
