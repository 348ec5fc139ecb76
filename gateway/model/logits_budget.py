"""The limit on how many logits one worker has asked a model's engine for at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

LARGEST_AT_ONCE = 4  # How many requests of the full --max-logits-mib size may run at once.


class LogitsBudget:
    """Queues requests for logits, since the engine reserves memory for each and could run out."""

    def __init__(self) -> None:
        self._held_tokens = 0
        self._line, self._freed = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def holding(self, tokens: int, largest: int) -> AsyncIterator[None]:
        """Reserve budget for the logits of `tokens` tokens, waiting until enough is free.

        `largest` is the most tokens for which one request may ask for logits.
        """
        async with self._line:
            while self._held_tokens and self._held_tokens + tokens > LARGEST_AT_ONCE * largest:
                self._freed.clear()
                await self._freed.wait()
        self._held_tokens += tokens
        try:
            yield
        finally:
            self._held_tokens -= tokens
            self._freed.set()
