"""A Redis or Valkey server that may be slow or down, which the log and the metrics then show."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from prometheus_client import Counter
from pydantic import SecretStr
from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import RedisError

from gateway.errors import first_line
from gateway.observability import metrics

log = logging.getLogger(__name__)

T = TypeVar("T")

PREFIX = "triton-gateway:"  # The start of every name that the gateway uses in Redis.
TIMEOUT_S = 2
# How long to skip the server after it fails, so that one that hangs delays only a few requests.
SKIPPED_FOR_S = 5
CONNECTIONS = 16


class RedisClient:
    """`name` is the store's label in the metrics. `while_down` tells the log what a fault costs."""

    def __init__(self, url: SecretStr, name: str, errors: Counter, while_down: str) -> None:
        pool = BlockingConnectionPool.from_url(url.get_secret_value(), max_connections=CONNECTIONS)
        self.redis = Redis.from_pool(pool)
        self._name, self._while_down = name, while_down
        self.errors = errors
        self._seconds = metrics.STORE_SECONDS.labels(name)
        self._failed_at: float | None = None

    async def use(self, operation: Callable[[Redis], Awaitable[T]]) -> T | None:
        """Run an operation. If the server is down, count an error and return None."""
        if self._failed_at is not None and monotonic() - self._failed_at < SKIPPED_FOR_S:
            self.errors.inc()
            return None
        began = monotonic()
        try:
            async with asyncio.timeout(TIMEOUT_S):
                result = await operation(self.redis)
        except (RedisError, OSError) as error:
            self.errors.inc()
            if self._failed_at is None:
                why, cost = first_line(error), self._while_down
                log.warning("The %s store is down (%s), so %s.", self._name, why, cost)
            self._failed_at = monotonic()
            return None
        finally:
            self._seconds.observe(monotonic() - began)
        if self._failed_at is not None:
            log.info("The %s store is up again.", self._name)
            self._failed_at = None
        return result

    async def probe(self) -> None:
        """Ask the server anything, so that a wrong URL is logged at start-up."""
        await self.use(lambda redis: redis.exists(PREFIX))
