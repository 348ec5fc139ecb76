"""The generations of one HTTP request, running side by side. A single prompt is a batch of one."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gateway.errors import GatewayError
from gateway.generation.generation import Generation
from gateway.generation.leg import Ending
from gateway.stream import Finish, Token

# Receives a generation's position and its new tokens. Its last tokens come with its ending.
OnUpdate = Callable[[int, list[Token], Ending | None], None]
# A batch starts this many generations, and more when gRPC has taken them. All at once would stall
# other streams, and queue a copy of the prompt for each.
STARTED_AT_ONCE = 16


class Batch:
    """Starts a request's generations, and keeps track of which have ended, and how."""

    def __init__(self, generations: Sequence[Generation], *, shows_cache_hits: bool = True) -> None:
        self._shows_cache_hits = shows_cache_hits
        self._unfinished = dict(enumerate(generations))
        self._unstarted = deque(self._unfinished)
        self._endings: dict[int, Ending] = {}
        self.generations, self.size = generations, len(generations)
        # Called once for each generation, when it has ended or been dropped.
        self.on_release: Callable[[Generation], None] = _ignore
        self._on_update: OnUpdate = _ignore

    @property
    def is_done(self) -> bool:
        return not self._unfinished

    def endings(self) -> list[Ending]:
        """Each generation's ending, in order. Call this only once the batch is done."""
        return [self._endings[position] for position in range(self.size)]

    def start(self, on_update: OnUpdate) -> None:
        """Start the generations. `close` must follow."""
        self._on_update = on_update
        self._start_some()

    def fail(self, error: GatewayError) -> None:
        """End every unfinished generation with an error."""
        while self._unstarted:
            self._deliver(self._unstarted.popleft(), [], error)
        for generation in list(self._unfinished.values()):
            generation.fail(error)

    def close(self) -> None:
        """Cancel the generations that are still running, because nobody will read them."""
        while self._unstarted:
            self.on_release(self._unfinished.pop(self._unstarted.pop()))
        while self._unfinished:
            _, generation = self._unfinished.popitem()
            generation.cancel()
            self.on_release(generation)
        # Each of these forms a reference cycle that would keep the request in memory.
        self._on_update, self.generations = _ignore, ()

    def _start_some(self, _: object = None) -> None:
        for _count in range(min(len(self._unstarted), STARTED_AT_ONCE)):
            position = self._unstarted.popleft()
            generation = self._unfinished[position]
            generation.start(partial(self._deliver, position))
        if not self._unstarted:
            return
        if generation.sending:
            generation.sending.add_done_callback(self._start_some)
        else:
            asyncio.get_running_loop().call_soon(self._start_some)

    def _deliver(self, position: int, tokens: list[Token], ending: Ending | None) -> None:
        if ending is not None:
            if isinstance(ending, Finish) and not self._shows_cache_hits:
                ending = replace(ending, cached_tokens=None)
            self.on_release(self._unfinished.pop(position))
            self._endings[position] = ending
        self._on_update(position, tokens, ending)


def _ignore(*_: object) -> None:
    pass
