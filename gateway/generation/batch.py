"""The generations of one HTTP request, running side by side. A single prompt is a batch of one."""

from collections.abc import Callable, Sequence
from functools import partial

from gateway.generation.generation import Generation
from gateway.generation.leg import Ending
from gateway.stream import Token

# Receives a generation's position and its new tokens. Its last tokens come with its ending.
OnUpdate = Callable[[int, list[Token], Ending | None], None]


class Batch:
    """Starts a request's generations, and keeps track of which have ended, and how."""

    def __init__(self, generations: Sequence[Generation]) -> None:
        self._unfinished = dict(enumerate(generations))
        self._endings: dict[int, Ending] = {}
        self.size = len(generations)

    @property
    def is_done(self) -> bool:
        return not self._unfinished

    def endings(self) -> list[Ending]:
        """Each generation's ending, in order. Call this only once the batch is done."""
        return [self._endings[position] for position in range(self.size)]

    def start(self, in_flight: set[Generation], on_update: OnUpdate) -> None:
        """Start every generation, and keep it in `in_flight` while it runs. `close` must follow."""
        self._in_flight, self._on_update = in_flight, on_update
        in_flight.update(self._unfinished.values())
        for position, generation in list(self._unfinished.items()):
            generation.start(partial(self._deliver, position))

    def close(self) -> None:
        """Cancel the generations that are still running, because nobody will read them."""
        while self._unfinished:
            _, generation = self._unfinished.popitem()
            generation.cancel()
            self._in_flight.remove(generation)
        # Drop the callback: it forms a reference cycle that would keep the request in memory.
        self._on_update = _ignore_update

    def _deliver(self, position: int, tokens: list[Token], ending: Ending | None) -> None:
        if ending is not None:
            self._in_flight.remove(self._unfinished.pop(position))
            self._endings[position] = ending
        self._on_update(position, tokens, ending)


def _ignore_update(position: int, tokens: list[Token], ending: Ending | None) -> None:
    pass
