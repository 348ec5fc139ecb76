"""The running batch. Requests join and leave it between forward passes."""

import threading
from collections.abc import Callable

import torch

from gateway.cpu.network import Feed, Network
from gateway.cpu.order import Capacity, Inputs, Order, Refused
from gateway.cpu.row import Client, Row

MAX_RUNNING = 64
# A long prompt is read over many passes, so that the other streams keep moving.
TOKENS_PER_PASS = 128


class Engine:
    def __init__(self, network: Network, capacity: Capacity, log: Callable[[str], None]) -> None:
        self._network, self._capacity, self._log = network, capacity, log
        self._rows: list[Row] = []
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, request_id: str, inputs: Inputs, client: Client) -> None:
        try:
            row = Row(request_id, Order.read(inputs, self._capacity), client)
        except Refused as refusal:
            client.fail(str(refusal))
            return
        with self._changed:
            self._rows.append(row)
            self._changed.notify()

    def stop(self, request_id: str) -> None:
        with self._changed:
            for row in self._rows:
                row.stop_requested |= row.request_id == request_id

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    @torch.inference_mode()
    def _run(self) -> None:
        while rows := self._wait_for_rows():
            for row in rows:
                if row.stop_requested or row.client.is_cancelled():
                    cause = "stopped" if row.stop_requested else "cancelled"
                    self._log(f"Request {row.request_id!r} was {cause} after {row.generated} ids.")
                    row.end()
            if running := [row for row in rows if not row.ended][:MAX_RUNNING]:
                self._step(running)

    def _wait_for_rows(self) -> list[Row]:
        """Nothing, once the engine is closed."""
        with self._changed:
            self._rows = [row for row in self._rows if not row.ended]
            self._changed.wait_for(lambda: self._rows or self._closed)
            return [] if self._closed else list(self._rows)

    def _step(self, rows: list[Row]) -> None:
        feeds = _share_a_pass(rows)
        try:
            logits = self._network.forward(list(feeds.values()))
        except Exception as error:  # The engine must outlive a pass that runs out of memory.
            for row in feeds:
                row.fail(f"The forward pass failed: {error!r}")
            return
        for row, its_logits in zip(feeds, logits, strict=True):
            try:
                if not row.unread():
                    row.advance(its_logits)
            except Exception as error:  # Say, penalties that left no token possible.
                row.fail(f"Choosing a token failed: {error!r}")


def _share_a_pass(rows: list[Row]) -> dict[Row, Feed]:
    """Rows with the least to read come first, so that no stream waits for a long prompt."""
    feeds: dict[Row, Feed] = {}
    room = TOKENS_PER_PASS
    for row in sorted(rows, key=lambda row: len(row.unread())):
        if ids := row.unread()[:room]:
            feeds[row] = (row.cache, ids)
            room -= len(ids)
    return feeds
