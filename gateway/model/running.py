"""Keeping models connected to Triton for as long as a request may use them."""

import asyncio
from collections.abc import Collection, Iterable
from contextlib import AsyncExitStack
from typing import Any

from gateway.model.model import Model


class RunningModels:
    """The models whose connections are open: those served now, and those that a reload replaced."""

    def __init__(self) -> None:
        self._open: dict[Model, AsyncExitStack] = {}
        self._retiring: set[asyncio.Task[None]] = set()

    async def start(self, models: Iterable[Model]) -> None:
        """Connect to Triton each of these models that is not connected yet."""
        for model in models:
            if model not in self._open:
                self._open[model] = stack = AsyncExitStack()
                await stack.enter_async_context(model.fleet.connected())

    def retire(self, models: Collection[Model], after: Collection[asyncio.Task[Any]]) -> None:
        """Disconnect models once the requests that may be using them have ended."""

        async def stop_later() -> None:
            if after:
                await asyncio.wait(after)
            await self._stop(models)

        if models:
            self._retiring.add(task := asyncio.create_task(stop_later()))
            task.add_done_callback(self._retiring.discard)

    async def aclose(self) -> None:
        await asyncio.gather(*self._retiring)
        await self._stop(list(self._open))

    async def _stop(self, models: Iterable[Model]) -> None:
        for model in models:
            await self._open.pop(model).aclose()
