"""A Redis or Valkey server that may be slow or down, which the log and the metrics then show."""

import asyncio
import logging
from collections.abc import Sequence
from contextvars import Context
from itertools import islice
from time import monotonic
from typing import Any

from prometheus_client import Counter
from pydantic import SecretStr
from redis.asyncio import Redis
from redis.exceptions import RedisError

from gateway.errors import first_line
from gateway.observability import metrics

log = logging.getLogger(__name__)

PREFIX = "triton-gateway:"  # The start of every name that the gateway uses in Redis.
TIMEOUT_S = 2
# How long to skip the server after it fails, so that one that hangs delays only a few requests.
SKIPPED_FOR_S = 5

Commands = Sequence[tuple[Any, ...]]
Answers = list[Any] | None  # One for each command, or None if the server is down.


class RedisClient:
    """Sends all waiting commands together, so that none waits for over two round trips.

    `name` is the store's label in the metrics. `while_down` tells the log what a fault costs.
    """

    def __init__(self, url: SecretStr, name: str, errors: Counter, while_down: str) -> None:
        self._redis = Redis.from_url(url.get_secret_value())
        self._name, self._errors, self._while_down = name, errors, while_down
        self._seconds = metrics.STORE_SECONDS.labels(name)
        self._failed_at: float | None = None
        self._unsent: list[tuple[Commands, asyncio.Future[Answers]]] = []
        self._sending: asyncio.Task[None] | None = None

    def send(self, commands: Commands) -> asyncio.Future[Answers]:
        """Run commands in the background. The result need not be awaited."""
        self._unsent.append((commands, result := asyncio.Future[Answers]()))
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(self._send_all(), context=Context())
        return result

    async def ask(self, commands: Commands, seconds: float = TIMEOUT_S) -> Answers:
        """Run commands, and return None if the server has not answered them in this time."""
        if (await asyncio.wait([result := self.send(commands)], timeout=seconds))[0]:
            return result.result()
        self._errors.inc()
        return None

    async def probe(self) -> None:
        """Ask the server anything, so that a wrong URL is logged at start-up."""
        await self.send([("EXISTS", PREFIX)])

    async def aclose(self) -> None:
        """Send the commands that are still waiting, and disconnect."""
        if self._sending:
            await self._sending
        await self._redis.aclose()

    async def _send_all(self) -> None:
        while self._unsent:
            calls, self._unsent = self._unsent, []
            answers = iter(await self._round_trip([c for each, _ in calls for c in each]) or ())
            for commands, result in calls:
                result.set_result(list(islice(answers, len(commands))) or None)

    async def _round_trip(self, commands: Commands) -> Answers:
        if self._failed_at is not None and monotonic() - self._failed_at < SKIPPED_FOR_S:
            self._errors.inc()
            return None
        began, pipeline = monotonic(), self._redis.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                answers: list[Any] = await pipeline.execute(raise_on_error=False)
            # `execute` would raise an error that quotes the whole command ahead of the reason.
            if refusal := next((each for each in answers if isinstance(each, RedisError)), None):
                raise refusal
        except (RedisError, OSError) as error:
            self._errors.inc()
            if self._failed_at is None:
                why, cost = first_line(error), self._while_down
                log.warning("The %s store is down (%s), so %s.", self._name, why, cost)
            self._failed_at = monotonic()
            return None
        finally:
            self._seconds.observe(monotonic() - began)
        if self._failed_at is not None:
            log.info("The %s store is up again.", self._name)
            self._failed_at = None
        return answers
