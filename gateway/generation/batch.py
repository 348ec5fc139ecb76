"""The generations of one HTTP request, running side by side. A single prompt is a batch of one."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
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

    def __init__(
        self, generations: Sequence[Generation], *, may_run_in_turns: bool = False
    ) -> None:
        self.generations, self.size = generations, len(generations)
        self.may_run_in_turns = may_run_in_turns
        self._unfinished = dict(enumerate(generations))
        self._tasks: list[asyncio.Task[None]] = []
        # Admission control sets these three. If fewer than all run at once, each generation awaits
        # `before_each` for its stream. `on_release` is called when one ends or is dropped.
        self.at_once = self.size
        self.before_each: Callable[[Generation], Awaitable[None]] | None = None
        self.on_release: Callable[[Generation], None] = _ignore

    @property
    def unfinished(self) -> int:
        return len(self._unfinished)

    @property
    def is_done(self) -> bool:
        return not self._unfinished

    def start(
        self,
        on_update: Callable[[int, Update], None],
        meter_for: Callable[[int], Meter | None] = lambda _: None,
    ) -> None:
        """Start the generations. `on_update` gets each one's index. Call `close` afterwards."""
        self._on_update, self._meter_for = on_update, meter_for
        self._unstarted = deque(range(self.at_once))
        self._later = deque(range(self.at_once, self.size))  # Each starts when another has ended.
        newest = self._start_some()
        if self._unstarted:
            self._tasks.append(asyncio.create_task(self._start_the_rest(newest)))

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
        # Break the reference cycles through the callbacks, which would keep the prompts in memory.
        self.before_each = None
        self.on_release = self._on_update = self._meter_for = _ignore

    async def _run(self, position: int) -> None:
        generation, on_update = self.generations[position], partial(self._on_update, position)
        try:
            if self.before_each:
                await self.before_each(generation)
            last = await generation.run(on_update, self._meter_for(position))
        except GatewayError as error:
            last = Update(ending=error.with_traceback(None))
        except Exception:  # Without an ending, the client would wait forever.
            log.exception("Unexpected error while reporting a generation")
            last = Update(ending=InternalError())
        # Report nothing if `close` has dropped the generation. One that `fail` ended first still
        # returns its error here, despite the cancellation.
        if self._unfinished.pop(position, None):
            self.on_release(generation)
            on_update(last)
            if self._later:
                self._tasks.append(asyncio.create_task(self._run(self._later.popleft())))

    def _start_some(self) -> Generation:
        for _ in range(min(len(self._unstarted), STARTED_AT_ONCE)):
            self._tasks.append(
                asyncio.create_task(self._run(position := self._unstarted.popleft()))
            )
        return self.generations[position]

    async def _start_the_rest(self, newest: Generation) -> None:
        while self._unstarted:
            if newest.sending:
                await asyncio.wait([newest.sending])
            newest = self._start_some()
            await asyncio.sleep(0)  # Let the new generations' tasks send their requests.


def _ignore(*_: object) -> None:
    pass
