import asyncio
from collections.abc import Callable
from time import monotonic


class Watchdog:
    """Calls back after each stretch of silence. A `reset` touches no timer, so tokens are cheap."""

    def __init__(self, seconds: float, on_silence: Callable[[], object]) -> None:
        self._seconds = seconds
        self._last = monotonic()
        # Only the timer holds the callback, so no reference cycle outlives `cancel`.
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check, on_silence)

    def reset(self) -> None:
        self._last = monotonic()

    def cancel(self) -> None:
        self._timer.cancel()

    def _check(self, on_silence: Callable[[], object]) -> None:
        left = self._last + self._seconds - monotonic()
        wait = left if left > 0 else self._seconds
        self._timer = asyncio.get_running_loop().call_later(wait, self._check, on_silence)
        if left <= 0:
            on_silence()
