"""The limit on a worker's open connections."""

import asyncio
import logging
import math
import resource
from contextlib import suppress
from time import monotonic

from gateway.config.settings import ServerSettings

log = logging.getLogger(__name__)

CONNECTIONS = "connections"  # The key of a worker's Connections in the ASGI lifespan state.
WARN_EVERY_S = 60
# Connections allowed beyond those that run or queue: idle ones, and those that are still sending.
SPARE_CONNECTIONS = 2048
OTHER_FILES = 128  # For Triton's connections, the subprocesses' pipes and libraries.


def allow_connections(settings: ServerSettings) -> int:
    """Raise the soft limit, which is usually 1,024, and return how many connections then fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    requests = settings.max_streams + settings.max_queue
    wanted = requests + SPARE_CONNECTIONS + OTHER_FILES
    if soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a further limit, below the hard one.
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    connections = min(requests + SPARE_CONNECTIONS, max(files - OTHER_FILES, files // 2))
    if connections <= requests:
        log.warning(
            "The limit of %d open files allows a worker %d connections, but --max-streams and "
            "--max-queue come to %d. Raise the hard limit (ulimit -Hn) to %d, or lower those.",
            files,
            connections,
            requests,
            wanted,
        )
    return connections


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
