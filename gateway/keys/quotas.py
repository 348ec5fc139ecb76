"""Each API key's rate limits, in requests and tokens a minute."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from operator import methodcaller

from limits import RateLimitItemPerMinute
from limits.aio.strategies import FixedWindowRateLimiter

from gateway.config.settings import KeySettings
from gateway.errors import RateLimited
from gateway.keys.store import LimitsStore

REQUESTS, TOKENS = "requests_per_minute", "tokens_per_minute"

per_minute = partial(RateLimitItemPerMinute, namespace="triton-gateway")


class Quotas:
    """Fixed-window rate limits. A key's one-minute window starts at its first use."""

    def __init__(self, store: LimitsStore) -> None:
        self._store = store
        # Token charges that the store has not been sent yet, by key name and that key's limit.
        self._unsent: Counter[tuple[str, int]] = Counter()
        self._sending: asyncio.Task[None] | None = None

    async def admit(self, key: KeySettings) -> None:
        """Count a request, or raise `RateLimited` if the key has used up one of its limits."""
        has_quota = key.tokens_per_minute or key.requests_per_minute
        if has_quota and (refusal := await self._store.use(partial(_refusal, key))):
            raise refusal

    def charge(self, key: KeySettings, tokens: int) -> None:
        """Charge a key for tokens. A background task updates the store, so that no stream waits."""
        if tokens and key.tokens_per_minute:
            self._unsent[key.name, key.tokens_per_minute] += tokens
            if not self._sending or self._sending.done():
                self._sending = asyncio.create_task(self._send())

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Test the store at start-up, to log a wrong URL. At shutdown, send all waiting charges."""
        await self._store.use(lambda limiter: limiter.test(per_minute(1), "probe"))
        yield
        if self._sending:
            await self._sending

    async def _send(self) -> None:
        while self._unsent:
            name, limit = oldest = next(iter(self._unsent))
            tokens = self._unsent.pop(oldest)
            await self._store.use(methodcaller("hit", per_minute(limit), name, TOKENS, cost=tokens))


async def _refusal(key: KeySettings, limiter: FixedWindowRateLimiter) -> RateLimited | None:
    if limit := key.tokens_per_minute:
        window = await limiter.get_window_stats(per_minute(limit), key.name, TOKENS)
        if not window.remaining:
            return _used_up(key, TOKENS, limit, window.reset_time)
    if limit := key.requests_per_minute:
        counted = per_minute(limit), key.name, REQUESTS
        if not await limiter.hit(*counted):
            window = await limiter.get_window_stats(*counted)
            return _used_up(key, REQUESTS, limit, window.reset_time)
    return None


def _used_up(key: KeySettings, setting: str, limit: int, reset_time: float) -> RateLimited:
    wait_s = max(math.ceil(reset_time - time.time()), 1)
    return RateLimited(
        f"The key {key.name} has used up its {setting} of {limit}. Try again in {wait_s} s.", wait_s
    )
