"""A timer that detects silence on a stream."""

import asyncio
from collections.abc import Callable
from time import monotonic


class Watchdog:
    """Calls `on_silence` each time that `seconds` pass after `last_activity`.

    Its owner sets `last_activity` to `monotonic()` for each token, which is far cheaper than
    restarting an asyncio timer.
    """

    def __init__(self, seconds: float, on_silence: Callable[[], object]) -> None:
        self.seconds, self.last_activity = seconds, monotonic()
        # The callback is stored only in the timer, so `cancel` leaves no reference cycle.
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check, on_silence)

    def cancel(self) -> None:
        self._timer.cancel()

    def _check(self, on_silence: Callable[[], object]) -> None:
        left = self.last_activity + self.seconds - monotonic()
        wait = left if left > 0 else self.seconds
        self._timer = asyncio.get_running_loop().call_later(wait, self._check, on_silence)
        if left <= 0:
            on_silence()
