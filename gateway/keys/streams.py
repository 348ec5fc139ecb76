"""A key's `max_streams`, which all of a gateway's workers count together."""

import os
from itertools import count

from gateway.errors import InvalidRequest, RateLimited
from gateway.keys.keyring import Key
from gateway.store.embedded import EmbeddedStore, answer_to
from gateway.store.memory import MemoryStore

NUMBERS = count()


class KeyStreams:
    """The streams of its key that one request holds, from before its body is read to its end.

    Those of a key with no limit are counted too, since a reload may give it one.
    """

    def __init__(self, key: Key, store: EmbeddedStore) -> None:
        self.key, self._store = key, store
        self._holder, self._held = (os.getpid(), next(NUMBERS)), 0

    async def hold(self, least: int, most: int) -> int:
        """Hold as many streams as the limit leaves, up to `most`. Raises if `least` do not fit."""
        name, limit = self.key.name, self.key.settings.max_streams
        if limit and least > limit:
            raise InvalidRequest(
                f"This request asks for {least} generations, but the key {name} runs at most "
                f"{limit} at once (max_streams). Ask for fewer."
            )
        if most != self._held:
            self._held = most
            asking = self._store.call(MemoryStore.hold_streams, self._holder, name, most, limit)
            if limit and (held := await answer_to(asking)) is not None:
                self._held = held
        if self._held < least:
            self.keep_at_most(0)
            raise RateLimited(
                f"The key {name} is at its max_streams of {limit}. Try again when one of its "
                "streams has ended."
            )
        return self._held

    def keep_at_most(self, streams: int) -> None:
        if streams < self._held:
            self._held = streams
            self._store.call(MemoryStore.hold_streams, self._holder, self.key.name, streams, None)
