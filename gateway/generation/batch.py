"""The generations of one call, running side by side. A single request is a batch of one."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import partial

from gateway.errors import Overloaded
from gateway.generation.generation import Ending, Generation
from gateway.stream import Token

# Responses that may wait for a client, beyond what its socket holds: about a megabyte.
BACKLOG_PER_STREAM = 4096


@dataclass(slots=True)
class Update:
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
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Future[None] = self._loop.create_future()
        for position, generation in enumerate(generations):
            generation.start(partial(self._deliver, position))

    @property
    def over(self) -> bool:
        return not (self._running or self._updates)

    def news(self) -> Awaitable[None]:
        """Done when there are updates, or on `wake`. A bare future costs a fraction of an Event."""
        return self._news

    def take(self) -> list[Update]:
        """All that has happened since the last call."""
        updates, self._updates, self._news = self._updates, [], self._loop.create_future()
        return updates

    def wake(self) -> None:
        if not self._news.done():
            self._news.set_result(None)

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
        self.wake()
        if ending is None and len(self._updates) > self._backlog_limit:
            self._running[position].fail(
                Overloaded("The client reads too slowly. Read, or ask for less.")
            )
