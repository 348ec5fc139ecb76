"""Admission control: the limit on how many generations one worker runs at once."""

from gateway.errors import BackendUnavailable, InvalidRequest, Overloaded
from gateway.generation.batch import Batch, OnUpdate
from gateway.generation.generation import Generation

SHUTTING_DOWN = "The gateway is shutting down. Try again."


class Admission:
    """Tracks a worker's running generations, and refuses new ones when it is full or stopping."""

    def __init__(self, max_streams: int) -> None:
        self._max_streams = max_streams
        self.running: dict[Generation, Batch] = {}
        self._draining = False

    def check(self, count: int) -> None:
        """Raise unless `count` more generations can start now."""
        if count > self._max_streams:  # This is not a 429, because retrying could never help.
            raise InvalidRequest(
                f"This request asks for {count} generations, but the gateway runs at most "
                f"{self._max_streams} at once (--max-streams). Ask for fewer."
            )
        if self._draining:
            raise BackendUnavailable(SHUTTING_DOWN)
        if len(self.running) + count > self._max_streams:
            raise Overloaded(
                "The gateway is at its limit of concurrent streams. Try again shortly."
            )

    def start(self, batch: Batch, on_update: OnUpdate) -> None:
        """Start a whole batch, or raise and start none of it."""
        self.check(batch.size)
        batch.start(self.running, on_update)

    def drain(self) -> None:
        """Refuse all new generations, and let the running ones continue."""
        self._draining = True

    def end_all(self) -> None:
        """End every running generation with an error that says the gateway is stopping."""
        for batch in set(self.running.values()):
            batch.fail(BackendUnavailable(SHUTTING_DOWN))
