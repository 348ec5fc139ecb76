"""Where the per-minute counts are kept: in this worker's memory, or in Redis or Valkey."""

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
SKIPPED_FOR_S = 5  # After a failure, so that a store which hangs delays few requests.
CONNECTIONS = 8


class LimitsStore:
    """A store that fails open: while it is down, requests go on without per-minute limits."""

    def __init__(self, url: SecretStr | None) -> None:
        self._limiter = FixedWindowRateLimiter(_storage(url))
        self._connections = asyncio.Semaphore(CONNECTIONS)
        self._failed_at: float | None = None

    async def use(self, operation: Callable[[FixedWindowRateLimiter], Awaitable[T]]) -> T | None:
        """Run an operation on the limiter. If the store is down, count that and return None."""
        async with self._connections:  # The wait for one of these is no fault of the store's.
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
