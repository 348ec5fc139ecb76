"""The fair scheduler, which hands out all that is scarce in a worker: streams, threads and memory.

A `Pool` is a limited amount of something. A request's `Claim` takes amounts from one or more pools
at once, and waits if they have no room. Waiting claims are served by these rules:

1. A higher priority goes first. Callers of equal priority take turns, and a wait that times out
   counts as a turn. One caller's claims for the same amounts go in the order of their arrival.
2. A claim may pass one of its own priority that does not fit, so that free room is used. That ends
   once all that the passed claim lacks was taken after it arrived, so it is not starved.
3. What a pool reserves for a caller is always that caller's, whoever else is waiting.
"""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain, count, takewhile
from time import monotonic
from typing import Any

from cachetools import LRUCache

from gateway import request_context
from gateway.errors import GatewayError, Overloaded
from gateway.request_context import ClientLeft, RequestContext

QUEUE_FULL = "The queue is full (--max-queue), and other requests go first. Try again shortly."
REMEMBERED_TURNS = 10_000  # With no keys, each address is a caller, so there can be any number.

Caller = str | None


@dataclass(eq=False)
class Pool:
    """A limited amount of something. `name` ends the sentence "The request waited 30 s for"."""

    name: str
    limit: float = math.inf
    reserved: Mapping[Caller, int] = field(default_factory=dict)
    used: int = 0
    held_by: dict[Caller, int] = field(default_factory=dict)

    def room_for(self, caller: Caller) -> float:
        kept = (self.unused_reserve(other) for other in self.reserved if other != caller)
        return self.limit - self.used - (sum(kept) if self.reserved else 0)

    def most_for(self, caller: Caller) -> float:
        """The room that a caller would have if the pool were idle."""
        return self.limit - sum(self.reserved.values()) + self.reserved.get(caller, 0)

    def unused_reserve(self, caller: Caller) -> int:
        return max(self.reserved.get(caller, 0) - self.held_by.get(caller, 0), 0)

    def count(self, caller: Caller, change: int) -> None:
        self.used += change
        if held := self.held_by.pop(caller, 0) + change:
            self.held_by[caller] = held


Amounts = Mapping[Pool, int]


class Claim:
    """What the current request holds of a scheduler's pools. As a context manager, it returns all.

    A claim that `may_be_dropped` counts toward the queue's length, and gives way if that is full.
    """

    def __init__(
        self,
        scheduler: "Scheduler",
        context: RequestContext | None = None,
        *,
        may_be_dropped: bool = True,
    ) -> None:
        self._scheduler, self.may_be_dropped = scheduler, may_be_dropped
        self.context = context = context or request_context.current()
        self.caller, self.priority = context.caller, context.key_priority
        self.held: dict[Pool, int] = {}
        self.needs: Amounts = {}
        self.awaited: Pool | None = None  # The first of the pools in `needs` that has had no room.
        self.arrival = self.granted_at = 0  # Ticks of the scheduler's clock.

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *_: object) -> None:
        self.give_back()

    def try_take(self, needs: Amounts) -> bool:
        """Take these amounts if that needs no wait."""
        if not (is_granted := self._scheduler.ask(self, needs)):
            self._scheduler.withdraw(self)
        return is_granted

    async def take(
        self,
        needs: Amounts,
        max_wait_s: float | None = None,
        *,
        client_left: asyncio.Future[None] | None = None,
        make_room: Callable[[], bool] = lambda: False,
    ) -> None:
        """Take these amounts, after a wait if need be. Raises if the claim is refused instead.

        The wait is at most --queue-timeout by default. `make_room` is called again and again
        until the claim fits, or it returns False.
        """
        scheduler = self._scheduler
        if scheduler.ask(self, needs):
            return
        answer = self.answer
        try:
            while not answer.done() and make_room():
                pass
            scheduler.trim_queue()
            await self._wait(max_wait_s or self.context.max_wait_s, client_left)
        except BaseException:
            if not answer.done():
                scheduler.withdraw(self)
            elif not answer.result():
                self.give_back(needs)
            raise
        if error := answer.result():
            raise error

    def hold(self, amounts: Amounts) -> None:
        """Take these amounts at once. The caller has made sure that they fit."""
        self._scheduler.grant(self, amounts)

    def give_back(self, amounts: Amounts | None = None) -> None:
        """Return these amounts, or all that is held."""
        if self.held:
            self._scheduler.release(self, dict(self.held) if amounts is None else amounts)

    def start_waiting(self, needs: Amounts, arrival: int) -> None:
        self.needs, self.arrival, self.awaited = needs, arrival, next(iter(needs))
        # A line is a first-in, first-out queue of one caller's claims that need the same.
        self.line: Hashable = self.caller, self.priority, *needs.items()
        # Resolves to None when the claim is granted, or to the error that refuses it.
        self.answer: asyncio.Future[GatewayError | None] = asyncio.Future()

    async def _wait(self, seconds: float, client_left: asyncio.Future[None] | None) -> None:
        began = monotonic()
        events: list[asyncio.Future[Any]] = (
            [self.answer, client_left] if client_left else [self.answer]
        )
        while not self.answer.done():
            if client_left and client_left.done():
                raise ClientLeft
            # The time starts again whenever another part of the same request is served.
            left_s = max(began, self.context.last_served_at) + seconds - monotonic()
            if left_s > 0:
                await asyncio.wait(events, timeout=left_s, return_when=asyncio.FIRST_COMPLETED)
                continue
            assert self.awaited
            self._scheduler.count_turn(self)
            waited = f"The request waited {seconds:g} s for {self.awaited.name}"
            late = Overloaded(f"{waited} (--queue-timeout). Try again shortly.")
            self._scheduler.refuse({self: late})


class Scheduler:
    """One queue of claims, for pools that are taken together. Requests use it through `Claim`."""

    def __init__(self, max_queue: float = math.inf) -> None:
        self.max_queue = max_queue
        self._lines: dict[Hashable, deque[Claim]] = {}
        self._queued_by: Counter[Caller] = Counter()
        self._holders: dict[Claim, None] = {}  # In the order of their last grants.
        self._clock = count(1)
        # Turns are kept for each pool, so that using one costs a caller no turn at another.
        self._turns: LRUCache[tuple[Caller, Pool | None], int] = LRUCache(REMEMBERED_TURNS)

    @property
    def is_queue_full(self) -> bool:
        return self._queued_by.total() >= self.max_queue

    def ask(self, claim: Claim, needs: Amounts) -> bool:
        """Grant a claim, or else queue it and return False."""
        if not self._lines and all(pool.room_for(claim.caller) >= n for pool, n in needs.items()):
            self.grant(claim, needs)
            return True
        claim.start_waiting(needs, next(self._clock))
        self._lines.setdefault(claim.line, deque()).append(claim)
        self._queued_by[claim.caller] += claim.may_be_dropped
        self._serve()
        return claim.answer.done()

    def grant(self, claim: Claim, amounts: Amounts) -> None:
        for pool, amount in amounts.items():
            pool.count(claim.caller, amount)
            claim.held[pool] = claim.held.get(pool, 0) + amount
        claim.granted_at, claim.context.last_served_at = next(self._clock), monotonic()
        self._holders[claim] = self._holders.pop(claim, None)

    def release(self, claim: Claim, amounts: Amounts) -> None:
        for pool, amount in amounts.items():
            pool.count(claim.caller, -amount)
            if left := claim.held.pop(pool, 0) - amount:
                claim.held[pool] = left
        if not claim.held:
            self._holders.pop(claim, None)
        self._serve()

    def withdraw(self, claim: Claim) -> None:
        self._dequeue(claim, None)
        self._serve()

    def refuse(self, errors: Mapping[Claim, GatewayError]) -> None:
        """End the waits of these claims with errors. Then grant whatever fits the limits now."""
        for claim, error in errors.items():
            if not claim.answer.done():
                self._dequeue(claim, error)
        self._serve()

    def count_turn(self, claim: Claim) -> None:
        for pool in claim.needs:
            self._turns[claim.caller, pool] = next(self._clock)

    def trim_queue(self) -> None:
        """If the queue is too long, refuse the claim that must give way."""
        if self._queued_by.total() > self.max_queue:
            droppable = (claim for claim in chain(*self._lines.values()) if claim.may_be_dropped)
            self.refuse({min(droppable, key=self._drop_order): Overloaded(QUEUE_FULL)})

    def giving_way(self, context: RequestContext, claims: Iterable[Claim]) -> Claim | None:
        """Which of these queued claims would be dropped to let a new request in, if any would."""
        waiting = (claim for claim in claims if not claim.answer.done())
        first = min(waiting, key=self._drop_order, default=None)
        own_order = context.key_priority, -self._queued_by[context.caller] - 1
        return first if first and self._drop_order(first)[:2] < own_order else None

    def _drop_order(self, claim: Claim) -> tuple[int, int, int]:
        """The lowest priority gives way, then the caller with most queued, and then its newest."""
        return claim.priority, -self._queued_by[claim.caller], -claim.arrival

    def _dequeue(self, claim: Claim, error: GatewayError | None) -> None:
        line = self._lines[claim.line]
        line.remove(claim)
        if not line:
            del self._lines[claim.line]
        if queued := self._queued_by.pop(claim.caller, 0) - claim.may_be_dropped:
            self._queued_by[claim.caller] = queued
        claim.answer.set_result(error)

    def _serve(self) -> None:
        while self._lines and (claim := self._next_to_serve()):
            self.count_turn(claim)
            self.grant(claim, claim.needs)
            self._dequeue(claim, None)

    def _next_to_serve(self) -> Claim | None:
        def order(claim: Claim) -> tuple[int, int, int]:
            return -claim.priority, self._turns.get((claim.caller, claim.awaited), 0), claim.arrival

        # For each pool that a claim is waiting for, the lowest priority that may pass that claim.
        passing: dict[Pool, float] = {}

        def may_take(claim: Claim, pool: Pool, amount: int) -> bool:
            if amount <= min(pool.unused_reserve(claim.caller), pool.limit - pool.used):
                return True
            has_turn = claim.priority >= passing.get(pool, -math.inf)
            return has_turn and amount <= pool.room_for(claim.caller)

        for claim in sorted((line[0] for line in self._lines.values()), key=order):
            lacking = (pool for pool, n in claim.needs.items() if not may_take(claim, pool, n))
            if not (pool := next(lacking, None)):
                return claim
            claim.awaited = pool
            if passing.get(pool, -math.inf) <= claim.priority:
                passing[pool] = claim.priority if self._may_be_passed(claim, pool) else math.inf
        return None

    def _may_be_passed(self, claim: Claim, pool: Pool) -> bool:
        """Whether a claim would not fit even without all that has been taken since it arrived."""
        if (room := pool.room_for(claim.caller)) <= 0:
            return False
        since = takewhile(lambda each: each.granted_at > claim.arrival, reversed(self._holders))
        return claim.needs[pool] > room + sum(each.held.get(pool, 0) for each in since)
