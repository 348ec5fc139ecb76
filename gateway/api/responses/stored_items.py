"""The output items of recent responses, so that a request can send an `item_reference` to one.

With its default settings, the Vercel AI SDK sends back the model's reasoning and text only so.
"""

import json
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from cachetools import TTLCache

from gateway import request_context
from gateway.api.responses.input_items import item_type
from gateway.errors import InvalidRequest

KEPT_S = 3600
MAX_BYTES = 64 * 2**20  # When the store is full, the items used least recently are dropped.
OVERHEAD_BYTES = 500  # Roughly what the cache itself needs for each item.
MAX_REFERENCED_BYTES = 16 * 2**20  # For one request, which could refer to an item many times.


class StoredItems:
    """One worker's stored items, in memory. An item belongs to the API key that it was made for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Long bodies are read on threads.
        self._items: TTLCache[tuple[str | None, str], str] = TTLCache(
            MAX_BYTES, KEPT_S, getsizeof=lambda item: len(item) + OVERHEAD_BYTES
        )

    def add(self, key_name: str | None, items: Iterable[Mapping[str, Any]]) -> None:
        for item in items:
            with self._lock, suppress(ValueError):  # The item is larger than the whole store.
                self._items[key_name, item["id"]] = json.dumps(item)

    def resolved(self, body: dict[str, Any]) -> dict[str, Any]:
        """The current request's body, with the stored items in place of references to them."""
        if not isinstance(items := body.get("input"), list):
            return body
        key_name = request_context.current().key_name
        found = [self._referenced_by(item, key_name) for item in items]
        if sum(map(len, found)) > MAX_REFERENCED_BYTES:
            raise InvalidRequest(
                f"The items that input refers to are over {MAX_REFERENCED_BYTES // 2**20} MiB."
            )
        pairs = zip(found, items, strict=True)
        return body | {"input": [json.loads(stored) if stored else item for stored, item in pairs]}

    def _referenced_by(self, item: Any, key_name: str | None) -> str:
        if not isinstance(item, dict) or item_type(item) != "item_reference":
            return ""
        with self._lock:
            return self._items.get((key_name, str(item.get("id"))), "")
