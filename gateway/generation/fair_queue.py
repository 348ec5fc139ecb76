"""The order in which waiting requests get their turn."""

import asyncio
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from itertools import chain, count

from gateway.config.settings import KeySettings
from gateway.errors import GatewayError
from gateway.generation.batch import Batch
from gateway.observability import metrics


class Waiter:
    """A request in the queue. `streams` is how many generations it needs of each model."""

    def __init__(self, key: KeySettings | None, batch: Batch, streams: Counter[str]) -> None:
        self.key_name = key.name if key else None
        self.priority = key.priority if key else 0
        self.batch, self.streams = batch, streams
        # Each key has its own line in the queue for each model, so a full model holds up no other.
        self.line: Hashable = self.key_name, frozenset(streams)
        # Completes with None at the request's turn, or with the error that refuses the request.
        self.answer: asyncio.Future[GatewayError | None] = asyncio.Future()


class FairQueue:
    """Lines of waiters. A higher priority goes first, and keys of equal priority take turns."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, deque[Waiter]] = {}  # In the order of their turns.
        self._waiting_by_key: Counter[str | None] = Counter()
        self._turns = count()
        self._last_turn_by_key: dict[str | None, int] = {}

    def __len__(self) -> int:
        return self._waiting_by_key.total()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __iter__(self) -> Iterator[Waiter]:
        return chain.from_iterable(self._lines.values())

    def add(self, waiter: Waiter) -> None:
        self._lines.setdefault(waiter.line, deque()).append(waiter)
        self._count(waiter, 1)

    def remove(self, waiter: Waiter, *, is_served: bool = False) -> None:
        line = self._lines[waiter.line]
        line.remove(waiter)
        if is_served:
            self._last_turn_by_key[waiter.key_name] = next(self._turns)
        if is_served or not line:
            del self._lines[waiter.line]
        if line:
            self._lines[waiter.line] = line
        self._count(waiter, -1)

    def heads(self, *, across_models: bool) -> list[Waiter]:
        """The first waiter of each line, in the order of their turns.

        With `across_models`, a key's turn on one model counts as its turn on all.
        """

        def order(head: Waiter) -> tuple[int, int]:
            last_turn = self._last_turn_by_key.get(head.key_name, -1) if across_models else 0
            return -head.priority, last_turn

        return sorted((line[0] for line in self._lines.values()), key=order)

    def first_to_drop(self, newest: Waiter | None = None) -> Waiter:
        """The waiter to drop when the queue is full.

        It is of the lowest priority, and of the key that has the most waiting.
        """

        def drop_order(line: deque[Waiter]) -> tuple[int, int, bool]:
            last = line[-1]
            return last.priority, -self._waiting_by_key[last.key_name], last is not newest

        return min(self._lines.values(), key=drop_order)[-1]

    def _count(self, waiter: Waiter, change: int) -> None:
        self._waiting_by_key[waiter.key_name] += change
        for model in waiter.streams:
            metrics.QUEUED.labels(model).inc(change)
