"""Which batches one worker is running, and whether it has room for another."""

from collections.abc import Sequence

from gateway.errors import BackendUnavailable, InvalidRequest, Overloaded
from gateway.generation.batch import Batch, OnUpdate
from gateway.generation.generation import Generation

SHUTTING_DOWN = "The gateway is shutting down. Try again."


class Admission:
    def __init__(self, max_streams: int) -> None:
        self._max_streams = max_streams
        self.running: set[Generation] = set()
        self._draining = False

    def check(self, count: int) -> None:
        if count > self._max_streams:  # Trying again would never help.
            raise InvalidRequest(
                f"This call has {count} generations, and the gateway runs {self._max_streams} at "
                "once (--max-streams). Send fewer."
            )
        if self._draining:
            raise BackendUnavailable(SHUTTING_DOWN)
        if len(self.running) + count > self._max_streams:
            raise Overloaded("The gateway is running all the streams it may. Try again shortly.")

    def start(self, generations: Sequence[Generation], on_update: OnUpdate) -> Batch:
        """All of them, or none."""
        self.check(len(generations))
        return Batch(generations, self.running, on_update)

    def drain(self) -> None:
        self._draining = True

    def end_all(self) -> None:
        for generation in list(self.running):
            generation.fail(BackendUnavailable(SHUTTING_DOWN))
