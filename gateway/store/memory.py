"""The contents of the embedded store, as plain data with no I/O."""

import time
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

WINDOW_S = 60
OVERHEAD_BYTES = 600  # Roughly the memory that a record takes besides its values.

Holder = tuple[int, int]  # A request that holds streams: its worker's process id, and a number.
Record = Mapping[str, bytes]  # A stored response's values, by field.
Places = Sequence[tuple[str, str]]  # Pairs of a record's name and one of its fields.


class Window(NamedTuple):
    """A per-minute counter's value, and how long it is until it starts again."""

    used: int
    seconds_left: float


def size_of(record: Record) -> int:
    return OVERHEAD_BYTES + sum(map(len, record.values()))


class MemoryStore:
    """Per-minute counters, each key's streams, and records that expire."""

    def __init__(self, max_bytes: int, ttl_s: float) -> None:
        self._windows: dict[str, tuple[int, float]] = {}  # Each counter's value and its end.
        self._holders: dict[Holder, tuple[str, int]] = {}  # A request's key, and its streams.
        self._streams: Counter[str] = Counter()
        self._max_bytes, self._ttl_s = max_bytes, ttl_s
        # Each owner's records with the times when they expire, oldest first.
        self._records: dict[str, OrderedDict[str, tuple[float, Record]]] = {}
        self._bytes: Counter[str] = Counter()

    def add(self, amounts: Mapping[str, int]) -> list[Window]:
        now, windows = time.time(), []
        for name, amount in amounts.items():
            used, end = self._windows.get(name, (0, now))
            used, end = (used + amount, end) if now < end else (amount, now + WINDOW_S)
            self._windows[name] = used, end
            windows.append(Window(used, end - now))
        return windows

    def hold_streams(self, holder: Holder, key_name: str, wanted: int, limit: int | None) -> int:
        """Set a request's streams to `wanted`, or to as many as `limit` leaves. Returns that."""
        self._streams[key_name] -= self._holders.pop(holder, ("", 0))[1]
        held = max(min(wanted, limit - self._streams[key_name]), 0) if limit else wanted
        if held:
            self._holders[holder] = key_name, held
            self._streams[key_name] += held
        return held

    def forget_worker(self, process_id: int) -> None:
        for holder, (key_name, _) in list(self._holders.items()):
            if holder[0] == process_id:
                self.hold_streams(holder, key_name, 0, None)

    def put(self, owner: str, name: str, record: Record) -> bool:
        """Store a record. To make room, the owner that has most loses its oldest ones."""
        if (size := size_of(record)) > self._max_bytes:
            return False
        self.drop_expired()
        while self._bytes.total() + size > self._max_bytes:
            largest = max(self._bytes, key=lambda each: self._bytes[each] + size * (each == owner))
            self.delete(largest, next(iter(self._records[largest])))
        self._records.setdefault(owner, OrderedDict())[name] = time.time() + self._ttl_s, record
        self._bytes[owner] += size
        return True

    def get(self, owner: str, places: Places) -> list[bytes]:
        """An owner's stored values at these places. A missing one is empty."""
        records, now = self._records.get(owner, OrderedDict()), time.time()
        found = ((records.get(name), field) for name, field in places)
        return [entry[1][field] if entry and now < entry[0] else b"" for entry, field in found]

    def size(self, owner: str, places: Places) -> list[int]:
        return list(map(len, self.get(owner, places)))

    def delete(self, owner: str, name: str) -> bool:
        if not (entry := self._records.get(owner, OrderedDict()).pop(name, None)):
            return False
        self._bytes[owner] -= size_of(entry[1])
        if not self._records[owner]:
            del self._records[owner], self._bytes[owner]
        return time.time() < entry[0]

    def drop_expired(self) -> None:
        for owner, records in list(self._records.items()):
            while records and records[oldest := next(iter(records))][0] <= time.time():
                self.delete(owner, oldest)
