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

# How many generations a batch starts at a time. The next group starts once gRPC has taken their
# requests. Starting all at once would stall other streams, and queue a prompt copy for each.
STARTED_AT_ONCE = 16


class Batch:
    """Runs each of a request's generations in a task, and keeps track of which have ended."""

    def __init__(self, generations: Sequence[Generation]) -> None:
        self.generations, self.size = generations, len(generations)
        self._unfinished = dict(enumerate(generations))
        self._unstarted = deque(self._unfinished)
        self._tasks: list[asyncio.Task[None]] = []
        # Called when a generation ends or is dropped, so that admission control frees its slot.
        self.on_release: Callable[[Generation], None] = lambda _: None

    @property
    def is_done(self) -> bool:
        return not self._unfinished

    def start(
        self,
        on_update: Callable[[int, Update], None],
        meter_for: Callable[[Generation], Meter | None] = lambda _: None,
    ) -> None:
        """Start the generations. `on_update` gets each one's index. Call `close` afterwards."""

        async def run(position: int) -> None:
            generation = self.generations[position]
            try:
                last = await generation.run(partial(on_update, position), meter_for(generation))
            except Exception:  # Without an ending, the client would wait forever.
                log.exception("Unexpected error while reporting a generation")
                last = Update(ending=InternalError())
            # Report nothing if `close` has dropped the generation. One that `fail` ended first
            # still returns its error here, despite the cancellation.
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
