"""The limit on open files, of which each client's connection takes one."""

import logging
import resource
from contextlib import suppress

from gateway.config.settings import ServerSettings

log = logging.getLogger(__name__)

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
