"""Keeping models connected to Triton for as long as a request may use them."""

import asyncio
from collections.abc import Collection, Iterable
from contextlib import AsyncExitStack

from gateway.model.model import Model
from gateway.request_context import RequestContext

POLL_S = 0.2


class RunningModels:
    """The models whose connections are open: those served now, and those that a reload replaced."""

    def __init__(self) -> None:
        self._open: dict[Model, AsyncExitStack] = {}
        self._retiring: set[asyncio.Task[None]] = set()

    async def start(self, models: Iterable[Model]) -> None:
        """Connect to Triton each of these models that is not connected yet."""
        new = {model: AsyncExitStack() for model in models if model not in self._open}
        self._open |= new
        await asyncio.gather(*(s.enter_async_context(m.fleet.connected()) for m, s in new.items()))

    def keep_only(self, models: Collection[Model], requests: Collection[RequestContext]) -> None:
        """Disconnect each other model, once none of these open requests can be using it."""
        for model in self._open.keys() - set(models):
            retiring = _close_after(model, self._open.pop(model), list(requests))
            self._retiring.add(task := asyncio.create_task(retiring))
            task.add_done_callback(self._retiring.discard)

    async def aclose(self) -> None:
        self.keep_only((), ())
        await asyncio.gather(*self._retiring)


async def _close_after(model: Model, stack: AsyncExitStack, requests: list[RequestContext]) -> None:
    while requests := [r for r in requests if r.fleets is None or model.fleet in r.fleets]:  # noqa: ASYNC110
        await asyncio.sleep(POLL_S)
    await stack.aclose()
