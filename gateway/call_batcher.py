"""Deferring function calls, so that the same step runs for many streams back to back.

An engine produces a token for all its streams at once. Carrying one token at a time from gRPC to
the client's socket finds the CPU caches cold at every step, and takes about a sixth more CPU.
"""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic, process_time
from typing import Any

log = logging.getLogger(__name__)

# How many deferred calls run together. A larger batch saves no CPU, and delays its first calls.
BATCH_SIZE = 24
# A worker is overloaded once it has used FULL_CORE of one CPU core for LOAD_WINDOW_S.
FULL_CORE, LOAD_WINDOW_S = 0.95, 1.0
# How long an overloaded worker delays its writes in order to join them. It is long enough
# to gather several tokens, and short enough that a stream still reads smoothly.
OVERLOAD_WAIT_S = 0.1


class CallBatcher:
    """Queues calls until `BATCH_SIZE` are waiting, or until the event loop's next iteration.

    With `waits_if_overloaded`, calls queue for `OVERLOAD_WAIT_S` while the worker is overloaded, so
    that several tokens of a stream share one write to its socket.
    """

    def __init__(self, *, waits_if_overloaded: bool = False) -> None:
        self._calls: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._waits_if_overloaded, self._is_overloaded = waits_if_overloaded, False
        self._window_start, self._cpu_at_window_start = monotonic(), process_time()

    def add(self, function: Callable[..., object], *arguments: Any) -> None:
        self._calls.append((function, arguments))
        if (waiting := len(self._calls)) == 1:
            if self._waits_if_overloaded and monotonic() - self._window_start > LOAD_WINDOW_S:
                self._measure_load()
            if self._is_overloaded:
                asyncio.get_running_loop().call_later(OVERLOAD_WAIT_S, self.flush)
            else:
                asyncio.get_running_loop().call_soon(self.flush)
        elif waiting == BATCH_SIZE and not self._is_overloaded:
            self.flush()

    def flush(self) -> None:
        """Make the queued calls now, in order."""
        calls, self._calls = self._calls, []
        for function, arguments in calls:
            try:
                function(*arguments)
            except Exception:  # One stream's exception must not drop the other streams' calls.
                log.exception("Unexpected error in a stream")

    def _measure_load(self) -> None:
        """Decide from CPU time whether the worker is overloaded, as gRPC hides its backlog."""
        now, cpu = monotonic(), process_time()
        self._is_overloaded = cpu - self._cpu_at_window_start > FULL_CORE * (
            now - self._window_start
        )
        self._window_start, self._cpu_at_window_start = now, cpu
