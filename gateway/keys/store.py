"""Where rate-limit counters are kept: in this worker's memory, or in Redis or Valkey."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from limits.aio.storage import MemoryStorage, RedisStorage, Storage
from limits.aio.strategies import FixedWindowRateLimiter
from limits.errors import StorageError
from pydantic import SecretStr

from gateway.errors import first_line
from gateway.observability import metrics

log = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_S = 0.5
# How long to skip the store after it fails, so that one that hangs delays only a few requests.
SKIPPED_FOR_S = 5
CONNECTIONS = 8


class LimitsStore:
    """The rate-limit store. It fails open: while it is down, per-minute limits are not enforced."""

    def __init__(self, url: SecretStr | None) -> None:
        self._limiter = FixedWindowRateLimiter(_storage(url))
        self._connections = asyncio.Semaphore(CONNECTIONS)
        self._failed_at: float | None = None

    async def use(self, operation: Callable[[FixedWindowRateLimiter], Awaitable[T]]) -> T | None:
        """Run a rate-limiter operation. If its store is down, count an error and return None."""
        # Waiting for a free connection does not count toward the store's timeout.
        async with self._connections:
            if self._failed_at is not None and monotonic() - self._failed_at < SKIPPED_FOR_S:
                metrics.LIMITS_STORE_ERRORS.inc()
                return None
            try:
                async with asyncio.timeout(TIMEOUT_S):
                    result = await operation(self._limiter)
            except (StorageError, TimeoutError) as error:
                self._note_failure(getattr(error, "storage_error", error))
                return None
        if self._failed_at is not None:
            log.info("The limits store is up again.")
            self._failed_at = None
        return result

    def _note_failure(self, error: Exception) -> None:
        metrics.LIMITS_STORE_ERRORS.inc()
        if self._failed_at is None:
            log.warning(
                "The limits store is down (%s), so per-minute limits are not enforced.",
                first_line(error),
            )
        self._failed_at = monotonic()


def _storage(url: SecretStr | None) -> Storage:
    if url is None:
        return MemoryStorage()
    return RedisStorage(
        f"async+{url.get_secret_value()}", wrap_exceptions=True, implementation="redispy"
    )
