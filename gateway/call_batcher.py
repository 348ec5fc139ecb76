"""Deferring function calls, so that the same step runs for many streams back to back.

An engine produces a token for all its streams at once. Carrying one token at a time from gRPC to
the client's socket finds the CPU caches cold at every step, and takes about a quarter more CPU.
"""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic, process_time
from typing import Any

log = logging.getLogger(__name__)

# How many deferred calls run together. More would save no CPU, and would delay the first ones.
BATCH_SIZE = 24
# A worker is overloaded if it has used this share of a core for this long.
FULL_CORE, LOAD_WINDOW_S = 0.95, 1.0
OVERLOAD_WAIT_S = 0.1  # Long enough for several tokens of a stream, and still smooth to read.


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


class OverloadBatcher(CallBatcher):
    """A `CallBatcher` that queues calls for `OVERLOAD_WAIT_S` while the worker is overloaded.

    Each stream then has several responses waiting, which share one write to its socket. The load is
    judged by CPU time, since gRPC does not tell how many responses it holds.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_overloaded = False
        self._window_start = monotonic(), process_time()

    def add(self, function: Callable[..., object], *arguments: Any) -> None:
        if not self._calls:
            self._measure_load()
            if self._is_overloaded:
                asyncio.get_running_loop().call_later(OVERLOAD_WAIT_S, self.flush)
        if self._is_overloaded:
            self._calls.append((function, arguments))
        else:
            super().add(function, *arguments)

    def _measure_load(self) -> None:
        start, cpu_at_start = self._window_start
        if (elapsed := monotonic() - start) > LOAD_WINDOW_S:
            self._is_overloaded = process_time() - cpu_at_start > FULL_CORE * elapsed
            self._window_start = monotonic(), process_time()
