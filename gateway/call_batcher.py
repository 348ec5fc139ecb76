"""Doing one step for many streams back to back.

An engine gives all its streams a token at once. Taking one token at a time from gRPC to its socket
leaves the processor's caches cold at every step, and costs about a quarter more.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)

# Larger rounds save no more, and keep their first streams waiting.
SIZE = 24


class CallBatcher:
    """Puts calls off until a round is full, or at most until the loop's next turn."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def add(self, function: Callable[..., object], *arguments: Any) -> None:
        self._calls.append((function, arguments))
        if (waiting := len(self._calls)) == 1:
            asyncio.get_running_loop().call_soon(self.run)
        elif waiting == SIZE:
            self.run()

    def run(self) -> None:
        """Makes the calls that are waiting, in order."""
        calls, self._calls = self._calls, []
        for function, arguments in calls:
            try:
                function(*arguments)
            except Exception:  # The other calls are other streams'.
                log.exception("Failed on a stream")
