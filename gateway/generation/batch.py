"""The generations of one call, running side by side. A single request is a batch of one."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gateway.errors import Overloaded
from gateway.generation.generation import Ending, Generation
from gateway.stream import Token

# Responses that may wait for a client, beyond what its socket holds: about a megabyte.
BACKLOG_PER_STREAM = 4096


class Update(NamedTuple):
    position: int
    tokens: list[Token]
    ending: Ending | None


class Batch:
    """It must be closed. Each generation is in `in_flight` for just as long as it runs."""

    def __init__(self, generations: Sequence[Generation], in_flight: set[Generation]) -> None:
        self._in_flight = in_flight
        in_flight.update(generations)
        self._running = dict(enumerate(generations))
        self._updates: list[Update] = []
        self._backlog_limit = BACKLOG_PER_STREAM * len(generations)
        self._news = asyncio.Event()
        for position, generation in enumerate(generations):
            generation.start(partial(self._deliver, position))

    @property
    def over(self) -> bool:
        return not (self._running or self._updates)

    async def updates(self) -> list[Update]:
        """All that has happened since the last call; nothing, if `wake` cut the wait short."""
        await self._news.wait()
        self._news.clear()
        updates, self._updates = self._updates, []
        return updates

    def wake(self) -> None:
        self._news.set()

    def close(self) -> None:
        """Cancel what is still running, because nobody will read it."""
        while self._running:
            _, generation = self._running.popitem()
            generation.cancel()
            self._in_flight.remove(generation)
        self._updates.clear()
        self.wake()

    def _deliver(self, position: int, tokens: list[Token], ending: Ending | None) -> None:
        if ending is not None:
            self._in_flight.remove(self._running.pop(position))
        self._updates.append(Update(position, tokens, ending))
        self._news.set()
        if ending is None and len(self._updates) > self._backlog_limit:
            self._running[position].fail(
                Overloaded("The client reads too slowly. Read, or ask for less.")
            )
