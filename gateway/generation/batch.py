"""The generations of one HTTP request, running side by side. A single prompt is a batch of one."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from gateway.errors import GatewayError, InternalError
from gateway.generation.generation import Generation
from gateway.generation.update import Update
from gateway.keys.meter import Meter

log = logging.getLogger(__name__)

# A batch starts this many generations, and more when gRPC has taken them. Starting all at once
# would stall other streams, and queue a copy of the prompt for each.
STARTED_AT_ONCE = 16


class Batch:
    """Runs each of a request's generations in a task, and keeps track of which have ended."""

    def __init__(self, generations: Sequence[Generation]) -> None:
        self.generations, self.size = generations, len(generations)
        self._unfinished = dict(enumerate(generations))
        self._unstarted = deque(self._unfinished)
        self._tasks: list[asyncio.Task[None]] = []
        # Admission's callback for each generation that has ended or been dropped.
        self.on_release: Callable[[Generation], None] = lambda _: None

    @property
    def is_done(self) -> bool:
        return not self._unfinished

    def start(
        self,
        on_update: Callable[[int, Update], None],
        meter_for: Callable[[Generation], Meter | None] = lambda _: None,
    ) -> None:
        """Start the generations, whose updates come with their positions. `close` must follow."""

        async def run(position: int) -> None:
            generation = self.generations[position]
            try:
                last = await generation.run(partial(on_update, position), meter_for(generation))
            except Exception:  # Without an ending, the client would wait forever.
                log.exception("Unexpected error while reporting a generation")
                last = Update(ending=InternalError())
            # A generation that is failed and then dropped still returns its error, to nobody.
            if self._unfinished.pop(position, None):
                self.on_release(generation)
                on_update(position, last)

        def start_some() -> Generation:
            for _ in range(min(len(self._unstarted), STARTED_AT_ONCE)):
                self._tasks.append(asyncio.create_task(run(position := self._unstarted.popleft())))
            return self.generations[position]

        async def start_the_rest(newest: Generation) -> None:
            while self._unstarted:
                if newest.sending:
                    await asyncio.wait([newest.sending])
                newest = start_some()
                await asyncio.sleep(0)  # Let the new generations' tasks send their requests.

        newest = start_some()
        if self._unstarted:
            self._tasks.append(asyncio.create_task(start_the_rest(newest)))

    def fail(self, error: GatewayError) -> None:
        """End every unfinished generation with an error."""
        for generation in self._unfinished.values():
            generation.fail(error)

    def close(self) -> None:
        """Cancel the generations that are still running, because nobody will read them."""
        while self._tasks:
            self._tasks.pop().cancel()
        while self._unfinished:
            self.on_release(self._unfinished.popitem()[1])
