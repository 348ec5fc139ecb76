"""Sending all the updates of one engine step to a gateway worker in one response.

Each send to Triton is a blocking round trip, and costs more than everything else about a token.
vLLM wakes all of a step's generations in one turn of the event loop, so their updates are gathered
until the next turn, and then sent on any one open request of the same channel.
"""

import asyncio
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

Update = dict[str, Any]
FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


@dataclass(slots=True, eq=False)
class Recipient:
    """One open Triton request. The requests of one gRPC stream share a `channel`."""

    id: str
    channel: str
    sender: Any
    updates_sent: int = 0
    has_ended: bool = False


class Outbox:
    """Gathers updates by channel, and completes each Triton request after its last update."""

    def __init__(self) -> None:
        self._open: dict[str, dict[Recipient, None]] = defaultdict(dict)  # Ordered sets.
        self._waiting: dict[str, list[Update]] = defaultdict(list)
        self._ended: list[Recipient] = []

    def open(self, recipient: Recipient) -> None:
        self._open[recipient.channel][recipient] = None

    def add(self, recipient: Recipient, update: Update) -> None:
        """Queue an update. One that has a `finish` is its request's last."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._flush)
        # Triton keeps the order of one request's responses only, so each update is numbered.
        update["id"], update["index"] = recipient.id, recipient.updates_sent
        recipient.updates_sent += 1
        self._waiting[recipient.channel].append(update)
        if "finish" in update:
            recipient.has_ended = True
            self._ended.append(recipient)

    def abandoned_ids(self) -> list[str]:
        """The ids of the requests whose gRPC stream has broken.

        `is_cancelled` is a round trip to Triton, so only one request of each stream is asked.
        """
        broken = (each for each in self._open.values() if next(iter(each)).sender.is_cancelled())
        return [recipient.id for recipients in broken for recipient in recipients]

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, defaultdict(list)
        ended, self._ended = self._ended, []
        for channel, updates in waiting.items():
            text = json.dumps(updates, separators=(",", ":"))
            tensor = pb_utils.Tensor("updates", np.array([text.encode()], np.object_))
            _send(next(iter(self._open[channel])), pb_utils.InferenceResponse([tensor]))
        for recipient in ended:
            del self._open[recipient.channel][recipient]
            if not self._open[recipient.channel]:
                del self._open[recipient.channel]
            _send(recipient, flags=FINAL)


def _send(recipient: Recipient, *response: Any, flags: int = 0) -> None:
    try:
        recipient.sender.send(*response, flags=flags)
    except pb_utils.TritonModelException as error:  # Other channels must still get their updates.
        pb_utils.Logger.log_error(f"Cannot send a response: {error}")
