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
    """A request in the admission queue. `streams` counts its generations for each model."""

    def __init__(self, key: KeySettings | None, batch: Batch, streams: Counter[str]) -> None:
        self.key_name = key.name if key else None
        self.priority = key.priority if key else 0
        self.batch, self.streams = batch, streams
        # The id of the request's FIFO sub-queue, or "line". Each API key has a line for each model,
        # so that a full model does not block requests for other models.
        self.line: Hashable = self.key_name, frozenset(streams)
        # Resolves to None when the request is admitted, or to the error that refuses it.
        self.answer: asyncio.Future[GatewayError | None] = asyncio.Future()


class FairQueue:
    """The admission queue: by priority, then round-robin among API keys of equal priority."""

    def __init__(self) -> None:
        # The FIFO sub-queues, in round-robin order: one that is served moves to the end.
        self._lines: dict[Hashable, deque[Waiter]] = {}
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
        """The first request of each FIFO sub-queue, in the order in which to serve them.

        With `across_models`, an API key's turn on one model counts as its turn on all.
        """

        def order(head: Waiter) -> tuple[int, int]:
            last_turn = self._last_turn_by_key.get(head.key_name, -1) if across_models else 0
            return -head.priority, last_turn

        return sorted((line[0] for line in self._lines.values()), key=order)

    def first_to_drop(self, newest: Waiter | None = None) -> Waiter:
        """The queued request to drop when the queue is full.

        Among the lowest priority, it belongs to the API key with the most requests waiting.
        """

        def drop_order(line: deque[Waiter]) -> tuple[int, int, bool]:
            last = line[-1]
            return last.priority, -self._waiting_by_key[last.key_name], last is not newest

        return min(self._lines.values(), key=drop_order)[-1]

    def _count(self, waiter: Waiter, change: int) -> None:
        self._waiting_by_key[waiter.key_name] += change
        for model in waiter.streams:
            metrics.QUEUED.labels(model).inc(change)
