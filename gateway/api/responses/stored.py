"""Stored responses, which a client may fetch, continue, or refer to by an item's id.

A response is one record of three values: the response object, its `output`, and its whole `input`,
with all that came before. So a conversation goes on after its first responses have expired.
"""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import orjson

from gateway import request_context
from gateway.api.common.body import NeedsStored, Reserve, check_json_limits
from gateway.api.responses.errors import PreviousResponseNotFound
from gateway.api.responses.input_items import Continued, item_type
from gateway.errors import BackendUnavailable, InvalidRequest, NotFound, quoted
from gateway.store.memory import Places
from gateway.store.stores import Stores

T = TypeVar("T")

# The start of every stored value, which is otherwise JSON. A value of another format, as a later
# release may write to the same Redis, counts as missing.
FORMAT = b"format 1\n"
RESPONSE_ID = re.compile(r"resp_[0-9a-f]{24}")
# An output item's id. The group is the random part of its response's id.
ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})_\d+")
MAX_SOURCES = 2000
STORE_DOWN = "The store of responses does not answer. Try again, or send the whole conversation."
SEND_ALL = "Send the whole conversation in input."
WHY_MISSING = "It has expired, was deleted or not stored, or belongs to another key."


class StoredResponses:
    """The stored responses that the current request may use: those of its own API key.

    The store is looked up at each use, because a config reload may turn it off in mid-request.
    """

    def __init__(self, stores: Stores) -> None:
        self._stores, self._owner = stores, request_context.current().key_name or ""
        self._fetched: dict[tuple[str, str], bytes] | None = None

    @property
    def is_on(self) -> bool:
        return self._stores.responses is not None

    async def save(self, response: Any, input_json: bytes) -> bool:
        """Store a response. Returns False if it is too large, or the store is off or down."""
        values = {"response": orjson.dumps(response), "output": orjson.dumps(response["output"])}
        record = {field: FORMAT + data for field, data in (values | {"input": input_json}).items()}
        records = self._stores.responses
        return bool(records and await records.put(self._owner, response["id"], record))

    async def response_json(self, response_id: str, reserve: Reserve) -> bytes:
        is_id = RESPONSE_ID.fullmatch(response_id)
        if not (is_id and (found := (await self._get([(response_id, "response")], reserve))[0])):
            raise self._not_found(response_id)
        return found

    async def delete(self, response_id: str) -> None:
        records = self._stores.responses if RESPONSE_ID.fullmatch(response_id) else None
        if not (records and _answered(await records.delete(self._owner, response_id))):
            raise self._not_found(response_id)

    def resolved(self, body: dict[str, Any]) -> dict[str, Any]:
        """A body with the stored items in its `input`. Raises `NeedsStored` to get them."""
        previous, items = body.get("previous_response_id") or "", body.get("input")
        if not isinstance(previous, str):
            raise InvalidRequest("previous_response_id must be a string.")
        sources = list(map(_source_of, items)) if isinstance(items, list) else []
        places = [(source, "output") for source in dict.fromkeys(filter(None, sources))]
        if RESPONSE_ID.fullmatch(previous):
            places += [(previous, "input"), (previous, "output")]
        if len(places) > MAX_SOURCES:
            raise InvalidRequest(f"input refers to items of more than {MAX_SOURCES} responses.")
        if places and self._fetched is None:

            async def fetch(reserve: Reserve) -> None:
                self._fetched = dict(zip(places, await self._get(places, reserve), strict=True))

            raise NeedsStored(body, fetch)
        stored = {place: _parsed(data) for place, data in (self._fetched or {}).items() if data}
        self._fetched = None
        if any(sources):
            items = _with_referenced(body["input"], stored)
        if not previous:
            return body | {"input": items} if any(sources) else body
        if not {(previous, "input"), (previous, "output")} <= stored.keys():
            problem = self._not_found(previous)
            raise PreviousResponseNotFound(f"previous_response_id: {problem} {SEND_ALL}")
        earlier = stored[previous, "input"] + stored[previous, "output"]
        return body | {"input": Continued(earlier, [] if items is None else items)}

    async def _get(self, places: Places, reserve: Reserve) -> list[bytes]:
        """The JSON at these places, or nothing where there is none. Memory is reserved first."""
        if not (records := self._stores.responses):
            return [b""] * len(places)
        await reserve(sum(_answered(await records.size(self._owner, places))))
        values = _answered(await records.get(self._owner, places))
        return [data.removeprefix(FORMAT) if data.startswith(FORMAT) else b"" for data in values]

    def _not_found(self, response_id: str) -> NotFound:
        why = WHY_MISSING if self.is_on else "This server stores none: response_store is off."
        return NotFound(f"There is no response {quoted(response_id)}. {why}")


def _answered(answer: T | None) -> T:
    if answer is None:
        raise BackendUnavailable(STORE_DOWN)
    return answer


def _parsed(data: bytes) -> Any:
    check_json_limits(data)
    return orjson.loads(data)


def _source_of(item: Any) -> str | None:
    """The id of the response that has the item which this one refers to, if it is a reference."""
    is_reference = isinstance(item, dict) and item_type(item) == "item_reference"
    found = ITEM_ID.fullmatch(str(item.get("id"))) if is_reference else None
    return found and f"resp_{found[1]}"


def _with_referenced(items: Sequence[Any], stored: dict[tuple[str, str], Any]) -> list[Any]:
    """The items with each reference replaced. One to a missing item is left, to be refused."""
    outputs = (output for (_, field), output in stored.items() if field == "output")
    by_id = {item["id"]: item for output in outputs for item in output}
    ids = [item["id"] for item in items if _source_of(item)]
    if len(set(ids)) < len(ids):  # A short body could otherwise stand for a huge conversation.
        raise InvalidRequest("input has more than one item_reference to the same item.")
    return [by_id.get(item["id"], item) if _source_of(item) else item for item in items]
