"""The limit on open files, of which each client's connection takes one."""

import logging
import resource
from contextlib import suppress

log = logging.getLogger(__name__)

# Connections allowed beyond --max-streams: idle ones, and those whose request is still coming.
SPARE_CONNECTIONS = 2048
OTHER_FILES = 128  # For Triton's connections, the subprocesses' pipes and libraries.


def raise_limit(max_streams: int) -> None:
    """Raise the soft limit, which is usually 1,024, and warn if the hard limit is too low."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max_streams + SPARE_CONNECTIONS + OTHER_FILES
    if soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a further limit, below the hard one.
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))
    if (connections := connection_limit(max_streams)) <= max_streams:
        log.warning(
            "The limit of %d open files allows a worker %d connections, but --max-streams is %d. "
            "Raise the hard limit (ulimit -Hn) to %d, or lower --max-streams.",
            _soft_limit(),
            connections,
            max_streams,
            wanted,
        )


def connection_limit(max_streams: int) -> int:
    files = _soft_limit()
    return min(max_streams + SPARE_CONNECTIONS, max(files - OTHER_FILES, files // 2))


def _soft_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
