"""Admission control: the limits on how many generations one worker runs at once."""

import asyncio
from collections import Counter
from functools import partial

from gateway.config.settings import KeySettings, ServerSettings
from gateway.errors import BackendUnavailable, GatewayError, InvalidRequest, Overloaded, RateLimited
from gateway.generation.batch import Batch
from gateway.generation.fair_queue import FairQueue, Waiter
from gateway.generation.generation import Generation
from gateway.model.registry import ModelRegistry

SHUTTING_DOWN = "The gateway is shutting down. Try again."
GATEWAY_FULL = "The gateway is at its limit of concurrent streams. Try again shortly."
QUEUE_FULL = "The queue is full (--max-queue), and other requests go first. Try again shortly."


class Admission:
    """Admission control: admits all of a request's generations at once, or queues or refuses it.

    Streams are counted by model name and API key name, so that the counts outlast a reload.
    """

    def __init__(self) -> None:
        self.running: dict[Generation, Batch] = {}
        self._running_by_model: Counter[str] = Counter()
        # The number of running and queued streams of each API key.
        self._held_by_key: Counter[str | None] = Counter()
        self._queue = FairQueue()
        self._draining = False

    def configure(self, settings: ServerSettings, models: ModelRegistry) -> None:
        """Set the limits. Running generations go on, even if the new limits are lower."""
        self._settings, self._model_limits = settings, models.max_streams
        for waiter in list(self._queue):
            try:
                self._check_fits_limits(waiter.streams)
            except InvalidRequest as refusal:
                self._refuse(waiter, refusal)
        self._serve_queue()

    def check(self, key: KeySettings | None, count: int) -> None:
        """Raise if `count` generations would now be refused, whatever their model."""
        settings = self._settings
        _check_can_ever_fit(count, settings.max_streams, "the gateway", "--max-streams")
        if self._draining:
            raise BackendUnavailable(SHUTTING_DOWN)
        if key and key.max_streams:
            _check_can_ever_fit(count, key.max_streams, f"the key {key.name}", "max_streams")
            if self._held_by_key[key.name] + count > key.max_streams:
                raise RateLimited(
                    f"The key {key.name} is at its max_streams of {key.max_streams}. Try again "
                    "when one of its streams has ended."
                )
        if not self._has_room(count) and len(self._queue) >= settings.max_queue:
            if not settings.max_queue:
                raise Overloaded(GATEWAY_FULL)
            key_name = key.name if key else None
            # Refuse now if the full queue would drop this API key's newest request: this one.
            if self._queue.first_to_drop().key_name == key_name:
                raise Overloaded(QUEUE_FULL)

    async def admit(self, key: KeySettings | None, batch: Batch) -> None:
        """Take room for a batch, waiting in the queue if need be. `batch.close` must follow."""
        self.check(key, batch.size)
        streams = Counter(generation.model.base_name for generation in batch.generations)
        self._check_fits_limits(streams)
        key_name = key.name if key else None
        self._held_by_key[key_name] += batch.size
        batch.on_release = partial(self._release, key_name)
        full_models = self._full_models(streams)
        if not (self._queue or full_models) and self._has_room(batch.size):
            self._take_room(batch)
        elif self._settings.max_queue:
            await self._wait(Waiter(key, batch, streams))
        elif full_models:
            # Report the model name that the caller used, since the caller's API key may not be
            # allowed to see a LoRA adapter's base model.
            name = min(
                g.model.names[0] for g in batch.generations if g.model.base_name in full_models
            )
            raise Overloaded(f"The model {name} is at its max_streams. Try again shortly.")
        else:
            raise Overloaded(GATEWAY_FULL)

    def drain(self) -> None:
        """Refuse all new and queued generations, and let the running ones continue."""
        self._draining = True
        for waiter in list(self._queue):
            self._refuse(waiter, BackendUnavailable(SHUTTING_DOWN))

    def end_all(self) -> None:
        """End every running generation with an error that says the gateway is stopping."""
        for batch in set(self.running.values()):
            batch.fail(BackendUnavailable(SHUTTING_DOWN))

    async def _wait(self, waiter: Waiter) -> None:
        self._queue.add(waiter)
        self._serve_queue()
        if not waiter.answer.done() and len(self._queue) > self._settings.max_queue:
            self._refuse(self._queue.first_to_drop(waiter), Overloaded(QUEUE_FULL))
            self._serve_queue()
        timeout_s = self._settings.queue_timeout
        try:
            await asyncio.wait([waiter.answer], timeout=timeout_s)
        finally:
            if not waiter.answer.done():  # Still queued, so the wait timed out or the client left.
                late = f"The request waited {timeout_s:g} s (--queue-timeout). Try again shortly."
                self._refuse(waiter, Overloaded(late))
                self._serve_queue()
        if error := waiter.answer.result():
            raise error
        if self._draining:
            raise BackendUnavailable(SHUTTING_DOWN)

    def _serve_queue(self) -> None:
        while self._queue and (waiter := self._next_to_run()):
            self._queue.remove(waiter, is_served=True)
            self._take_room(waiter.batch)
            waiter.answer.set_result(None)

    def _next_to_run(self) -> Waiter | None:
        """The next queued request, if it fits. Smaller ones may not overtake and starve a batch."""
        awaited_models: set[str] = set()
        for waiter in self._queue.heads(across_models=not self._has_room(len(self._queue))):
            if full_models := self._full_models(waiter.streams):
                awaited_models |= full_models
            elif awaited_models.isdisjoint(waiter.streams):
                return waiter if self._has_room(waiter.batch.size) else None
        return None

    def _check_fits_limits(self, streams: Counter[str]) -> None:
        _check_can_ever_fit(
            streams.total(), self._settings.max_streams, "the gateway", "--max-streams"
        )
        for model in streams.keys() & self._model_limits.keys():
            limit = self._model_limits[model]
            _check_can_ever_fit(streams[model], limit, "its model", "max_streams")

    def _refuse(self, waiter: Waiter, error: GatewayError) -> None:
        self._queue.remove(waiter)
        waiter.answer.set_result(error)

    def _has_room(self, count: int) -> bool:
        return len(self.running) + count <= self._settings.max_streams

    def _full_models(self, streams: Counter[str]) -> set[str]:
        return {
            model
            for model in streams.keys() & self._model_limits.keys()
            if self._running_by_model[model] + streams[model] > self._model_limits[model]
        }

    def _take_room(self, batch: Batch) -> None:
        for generation in batch.generations:
            self.running[generation] = batch
            self._running_by_model[generation.model.base_name] += 1

    def _release(self, key_name: str | None, generation: Generation) -> None:
        self._held_by_key[key_name] -= 1
        if self.running.pop(generation, None):
            self._running_by_model[generation.model.base_name] -= 1
            self._serve_queue()


def _check_can_ever_fit(count: int, limit: int, owner: str, setting: str) -> None:
    if count > limit:  # A request over the limit is invalid, not overloaded: no retry could help.
        raise InvalidRequest(
            f"This request asks for {count} generations, but {owner} runs at most {limit} at "
            f"once ({setting}). Ask for fewer."
        )
