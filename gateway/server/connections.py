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
# The connections allowed beyond running and queued requests, for idle and still-sending clients.
SPARE_CONNECTIONS = 2048
# The file descriptors kept free for connections to Triton, subprocess pipes and libraries.
OTHER_FILES = 128


def allow_connections(settings: ServerSettings) -> int:
    """Raise the soft limit on open files, usually 1,024, and return how many connections fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    requests = settings.max_streams + settings.max_queue
    wanted = requests + SPARE_CONNECTIONS + OTHER_FILES
    if soft < wanted:
        # Raising the limit can fail on macOS, which caps open files below the hard limit.
        with suppress(ValueError, OSError):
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
        # The connections that are waiting for a request, longest wait first, as an ordered set.
        self._waiting: dict[asyncio.Transport, None] = {}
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
        """Mark a connection as one that may be closed: it is idle, or its request is partial."""
        self._waiting[transport] = None

    def mark_busy(self, transport: asyncio.Transport) -> None:
        self._waiting.pop(transport, None)

    def closed(self, transport: asyncio.Transport) -> None:
        self._count -= 1
        self._waiting.pop(transport, None)
