"""The stores that a worker's settings ask for."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from pydantic import SecretStr

from gateway.config.settings import ServerSettings
from gateway.store.embedded import EmbeddedStore
from gateway.store.records import EmbeddedRecords, Records, RedisRecords
from gateway.store.redis_counts import RedisCounts


class Stores:
    """`counts` is None with no --limits-store, and `responses` is None if storing is off."""

    def __init__(self, settings: ServerSettings, socket_path: Path | None) -> None:
        self.embedded = EmbeddedStore(settings, socket_path)
        self.counts = RedisCounts(settings.limits_store) if settings.limits_store else None
        self.responses: Records | None = None
        if isinstance(settings.response_store, SecretStr):
            self.responses = RedisRecords(settings.response_store, settings)
        elif settings.response_store == "embedded":
            self.responses = EmbeddedRecords(self.embedded)

    def configure(self, settings: ServerSettings) -> None:
        """Apply a reloaded config, which can turn storing off, but not on."""
        if settings.response_store == "off":
            self.responses = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        in_redis = RedisCounts | RedisRecords
        stores = [each for each in (self.counts, self.responses) if isinstance(each, in_redis)]
        async with self.embedded.running():
            await asyncio.gather(*(store.client.probe() for store in stores))
            yield
            await asyncio.gather(*(store.client.aclose() for store in stores))
