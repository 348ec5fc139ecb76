"""Deferring function calls, so that the same step runs for many streams back to back.

An engine produces a token for all its streams at once. Carrying one token at a time from gRPC to
the client's socket finds the CPU caches cold at every step, and takes about a quarter more CPU.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)

# How many deferred calls run together. More would save no CPU, and would delay the first ones.
BATCH_SIZE = 24


class CallBatcher:
    """Queues calls until `BATCH_SIZE` are waiting, or until the event loop's next iteration."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def add(self, function: Callable[..., object], *arguments: Any) -> None:
        self._calls.append((function, arguments))
        if (waiting := len(self._calls)) == 1:
            asyncio.get_running_loop().call_soon(self.flush)
        elif waiting == BATCH_SIZE:
            self.flush()

    def flush(self) -> None:
        """Make the queued calls now, in order."""
        calls, self._calls = self._calls, []
        for function, arguments in calls:
            try:
                function(*arguments)
            except Exception:  # One stream's exception must not drop the other streams' calls.
                log.exception("Unexpected error in a stream")
