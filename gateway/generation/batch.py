"""The generations of one call, running side by side. A single request is a batch of one."""

from collections.abc import Callable, Sequence
from functools import partial

from gateway.generation.generation import Ending, Generation
from gateway.stream import Token

# Gets a generation's position, its new tokens, and with the last of them its ending.
OnUpdate = Callable[[int, list[Token], Ending | None], None]


class Batch:
    """It must be closed, once. Each generation is in `in_flight` for just as long as it runs."""

    def __init__(
        self, generations: Sequence[Generation], in_flight: set[Generation], on_update: OnUpdate
    ) -> None:
        self._in_flight, self._on_update = in_flight, on_update
        in_flight.update(generations)
        self._running = dict(enumerate(generations))
        for position, generation in enumerate(generations):
            generation.start(partial(self._deliver, position))

    def close(self) -> None:
        """Cancel what is still running, because nobody will read it."""
        while self._running:
            _, generation = self._running.popitem()
            generation.cancel()
            self._in_flight.remove(generation)
        del self._on_update  # It closes a reference cycle, which would keep the whole request.

    def _deliver(self, position: int, tokens: list[Token], ending: Ending | None) -> None:
        if ending is not None:
            self._in_flight.remove(self._running.pop(position))
        self._on_update(position, tokens, ending)
