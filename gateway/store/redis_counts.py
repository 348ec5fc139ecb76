"""Per-minute counters in Redis or Valkey, which several gateways share."""

from collections.abc import Mapping

from pydantic import SecretStr

from gateway.observability.metrics import LIMITS_STORE_ERRORS
from gateway.store.memory import WINDOW_S, Window
from gateway.store.redis_client import PREFIX, Commands, RedisClient

# A Lua script that adds an amount to each per-minute counter. It returns each counter's value, and
# the milliseconds until its minute ends.
ADD = f"""
local windows = {{}}
for n, name in ipairs(KEYS) do
  redis.call('SET', name, 0, 'NX', 'EX', {WINDOW_S})
  windows[n] = {{redis.call('INCRBY', name, ARGV[n]), redis.call('PTTL', name)}}
end
return windows
"""


class RedisCounts:
    def __init__(self, url: SecretStr) -> None:
        self.client = RedisClient(
            url, "limits", LIMITS_STORE_ERRORS, "each gateway goes by its own counts"
        )

    def add(self, amounts: Mapping[str, int]) -> None:
        """Add to counters in the background."""
        self.client.send(_addition(amounts))

    async def add_and_read(self, amounts: Mapping[str, int], seconds: float) -> list[Window] | None:
        """The counters after an addition, or None if Redis has not answered in this time."""
        answers = await self.client.ask(_addition(amounts), seconds)
        return answers and [Window(used, ms_left / 1000) for used, ms_left in answers[0]]


def _addition(amounts: Mapping[str, int]) -> Commands:
    names = [f"{PREFIX}count:{name}" for name in amounts]
    return [("EVAL", ADD, len(names), *names, *amounts.values())]
