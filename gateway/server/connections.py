"""The limit on a worker's open connections."""

import asyncio
import logging
import math
from time import monotonic

log = logging.getLogger(__name__)

CONNECTIONS = "connections"  # The key of a worker's Connections in the ASGI lifespan state.
WARN_EVERY_S = 60


class Connections:
    """Makes room for a new connection by closing the one that has waited longest for a request.

    Idle and slow clients can then use up neither the open files nor the memory.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self._count = limit, 0
        self._waiting: dict[asyncio.Transport, None] = {}  # An ordered set.
        self._warned_at = -math.inf

    def opened(self, transport: asyncio.Transport) -> None:
        self._count += 1
        self.mark_waiting(transport)
        if self._count > self.limit:
            oldest = next(iter(self._waiting))
            del self._waiting[oldest]
            oldest.abort()
            if monotonic() - self._warned_at > WARN_EVERY_S:
                self._warned_at = monotonic()
                log.warning("At the limit of %d connections: closing idle ones.", self.limit)

    def mark_waiting(self, transport: asyncio.Transport) -> None:
        """The connection is idle, or has sent only part of a request."""
        self._waiting[transport] = None

    def mark_busy(self, transport: asyncio.Transport) -> None:
        self._waiting.pop(transport, None)

    def closed(self, transport: asyncio.Transport) -> None:
        self._count -= 1
        self._waiting.pop(transport, None)
