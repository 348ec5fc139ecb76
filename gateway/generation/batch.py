"""The generations of one call, running side by side. A single request is a batch of one."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gateway.errors import GatewayError, InvalidRequest, Overloaded
from gateway.generation.generation import Ending, Generation
from gateway.stream import Token


class Update(NamedTuple):
    position: int
    tokens: list[Token]
    ending: Ending | None


class Slots:
    """Admission: how many generations one worker runs at once."""

    def __init__(self, size: int) -> None:
        self._size = self._free = size

    def take(self, count: int) -> None:
        if count > self._size:  # Trying again would never help.
            raise InvalidRequest(
                f"This call has {count} generations, and the gateway runs {self._size} at once "
                "(--max-streams). Send fewer."
            )
        if count > self._free:
            raise Overloaded("The gateway is running all the streams it may. Try again shortly.")
        self._free -= count

    def give_back(self) -> None:
        self._free += 1


class Batch:
    """Starts all its generations or none. It must be closed."""

    def __init__(self, generations: Sequence[Generation], slots: Slots) -> None:
        slots.take(len(generations))
        self._slots = slots
        self._running = dict(enumerate(generations))
        self._updates: list[Update] = []
        self._news = asyncio.Event()
        for position, generation in self._running.items():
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

    def fail(self, error: GatewayError) -> None:
        """End each generation that is still running, with `error`."""
        for generation in list(self._running.values()):
            generation.on_failure(error)

    def close(self) -> None:
        """Cancel what is still running, because nobody will read it."""
        while self._running:
            _, generation = self._running.popitem()
            generation.cancel()
            self._slots.give_back()
        self._updates.clear()
        self.wake()

    def _deliver(self, position: int, tokens: list[Token], ending: Ending | None) -> None:
        if ending is not None:
            del self._running[position]
            self._slots.give_back()
        self._updates.append(Update(position, tokens, ending))
        self._news.set()
