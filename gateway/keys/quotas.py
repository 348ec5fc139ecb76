"""Each API key's rate limits, in requests and tokens a minute."""

import math
from collections.abc import Mapping

from gateway import request_context
from gateway.config.settings import KeySettings
from gateway.errors import RateLimited
from gateway.store.embedded import EmbeddedStore, answer_to
from gateway.store.memory import WINDOW_S, MemoryStore, Window
from gateway.store.redis_counts import RedisCounts

MAX_WAIT_S = 0.5  # How long a request waits for Redis, before it goes by this gateway's counts.


class Quotas:
    """Fixed-window rate limits. A key's one-minute window starts at its first use.

    The gateway always counts for itself. It goes by Redis's counts instead whenever those come.
    """

    def __init__(self, own: EmbeddedStore, shared: RedisCounts | None) -> None:
        self._own, self._shared = own, shared

    async def admit(self, key: KeySettings, requests: int = 1) -> None:
        """Count a request, and add the `x-ratelimit` headers to its reply.

        Raises `RateLimited` if the key has used up one of its limits.
        """
        if not (limits := _limits(key)):
            return
        amounts = {unit: requests if unit == "requests" else 0 for unit in limits}
        windows = dict(zip(limits, await self._count(key, amounts), strict=False))
        used_up = [u for u, window in windows.items() if window.used - amounts[u] >= limits[u]]
        if used_up and amounts.get("requests"):  # A refused request does not count.
            self._add(key, {"requests": -requests})
        headers = request_context.current().reply_headers
        for unit, window in windows.items():
            left = limits[unit] - window.used + (amounts[unit] if used_up else 0)
            headers[f"x-ratelimit-limit-{unit}"] = str(limits[unit])
            headers[f"x-ratelimit-remaining-{unit}"] = str(max(left, 0))
            headers[f"x-ratelimit-reset-{unit}"] = f"{_whole_seconds(window)}s"
        if used_up:
            wait_s, unit = max((_whole_seconds(windows[unit]), unit) for unit in used_up)
            raise RateLimited(
                f"The key {key.name} has used up its {unit}_per_minute of {limits[unit]}. Try "
                f"again in {wait_s} s.",
                wait_s,
            )

    def charge(self, key: KeySettings, tokens: int) -> None:
        """Charge a key for tokens, with no wait for any store."""
        if tokens and key.tokens_per_minute:
            self._add(key, {"tokens": tokens})

    async def _count(self, key: KeySettings, amounts: Mapping[str, int]) -> list[Window]:
        named = _by_counter_name(key, amounts)
        own = self._own.call(MemoryStore.add, named)
        shared = self._shared and await self._shared.add_and_read(named, MAX_WAIT_S)
        return shared or await answer_to(own) or []

    def _add(self, key: KeySettings, amounts: Mapping[str, int]) -> None:
        self._own.call(MemoryStore.add, named := _by_counter_name(key, amounts))
        if self._shared:
            self._shared.add(named)


def _whole_seconds(window: Window) -> int:
    """The time until a window ends, rounded up so that a client never comes back too early."""
    return min(math.floor(window.seconds_left) + 1, WINDOW_S)


def _limits(key: KeySettings) -> dict[str, int]:
    limits = {"requests": key.requests_per_minute, "tokens": key.tokens_per_minute}
    return {unit: limit for unit, limit in limits.items() if limit}


def _by_counter_name(key: KeySettings, amounts: Mapping[str, int]) -> dict[str, int]:
    """A counter's name has its limit, so that changing a limit starts its count afresh."""
    return {f"{_limits(key)[unit]}-{unit}:{key.name}": n for unit, n in amounts.items()}
