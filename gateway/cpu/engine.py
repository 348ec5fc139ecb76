"""The running batch. Requests join and leave it between forward passes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from gateway.cpu.guides import Guides
from gateway.cpu.network import Feed, Network
from gateway.cpu.order import Capacity, Inputs, Order, Refused
from gateway.cpu.row import Client, Row

MAX_RUNNING = 64
# A long prompt is read over many passes, so that the other streams keep moving.
TOKENS_PER_PASS = 128
LONGEST_WRITE = 512  # Up to here, a guide's Write enters the cache in one pass, whatever the room.


class Engine:
    def __init__(
        self, network: Network, guides: Guides, capacity: Capacity, log: Callable[[str], None]
    ) -> None:
        self._network, self._guides, self._capacity, self._log = network, guides, capacity, log
        self._rows: list[Row] = []
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, request_id: str, inputs: Inputs, client: Client) -> None:
        try:
            order = Order.read(inputs, self._capacity)
        except Refused as refusal:
            client.fail(str(refusal))
            return
        guide = self._guides.new(order.grammar) if order.grammar else None
        with self._changed:
            self._rows.append(Row(request_id, order, client, guide))
        if guide:
            guide.add_done_callback(lambda _: self._wake())
        self._wake()

    def stop(self, request_id: str) -> None:
        with self._changed:
            for row in self._rows:
                row.stop_requested |= row.request_id == request_id

    def close(self) -> None:
        self._closed = True
        self._wake()
        self._thread.join()
        self._guides.close()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify()

    @torch.inference_mode()
    def _run(self) -> None:
        while rows := self._wait_for_rows():
            for row in rows:
                with _failing_alone(row):
                    self._attend_to(row)
            if running := [row for row in rows if not row.ended][:MAX_RUNNING]:
                self._step(running)

    def _wait_for_rows(self) -> list[Row]:
        """Nothing, once the engine is closed."""
        with self._changed:
            self._rows = [row for row in self._rows if not row.ended]
            self._changed.wait_for(lambda: self._closed or any(row.ready for row in self._rows))
            return [] if self._closed else [row for row in self._rows if row.ready]

    def _attend_to(self, row: Row) -> None:
        if row.stop_requested or row.client.is_cancelled():
            cause = "stopped" if row.stop_requested else "cancelled"
            self._log(f"Request {row.request_id!r} was {cause} after {len(row.generated())} ids.")
            row.end()
        elif not row.begun:
            row.begin(self._capacity.fast_forward)

    def _step(self, rows: list[Row]) -> None:
        feeds = _share_a_pass(rows)
        try:
            logits = self._network.forward(list(feeds.values()))
        except Exception as error:  # The engine must outlive a pass that runs out of memory.
            for row in feeds:
                row.fail(f"The forward pass failed: {error!r}")
            return
        for row, its_logits in zip(feeds, logits, strict=True):
            if not row.unread():
                with _failing_alone(row):
                    row.advance(its_logits)


@contextmanager
def _failing_alone(row: Row) -> Iterator[None]:
    """For a bad grammar, say, or bans that leave no token."""
    try:
        yield
    except Exception as error:
        row.fail(f"The request cannot go on: {error!r}")


def _share_a_pass(rows: list[Row]) -> dict[Row, Feed]:
    """Rows with the least to read come first, so that no stream waits for a long prompt."""
    feeds: dict[Row, Feed] = {}
    room = TOKENS_PER_PASS
    for row in sorted(rows, key=lambda row: len(row.unread())):
        ids = row.unread()
        if ids := ids[: room if row.unread_prompt() > room else LONGEST_WRITE]:
            feeds[row] = (row.cache, ids)
            room = max(room - len(ids), 0)
    return feeds
