"""Admission control: the limits on how many generations one worker runs at once."""

from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import ExitStack
from functools import partial

from gateway import request_context
from gateway.config.settings import ServerSettings
from gateway.errors import BackendUnavailable, GatewayError, InvalidRequest, Overloaded
from gateway.generation.batch import Batch
from gateway.generation.generation import Generation
from gateway.keys.keyring import Key, Keyring
from gateway.keys.streams import KeyStreams
from gateway.model.registry import ModelRegistry
from gateway.observability import metrics
from gateway.request_context import RequestContext
from gateway.scheduler import QUEUE_FULL, Amounts, Claim, Pool, Scheduler

SHUTTING_DOWN = "The gateway is shutting down. Try again."
GATEWAY_FULL = "The gateway is at its limit of concurrent streams. Try again shortly."
MEMORY_NEEDED = "Requests that go first need this one's memory (--body-budget-mib). Try again."


class Admission:
    """Gives a request's generations their streams all at once, or queues or refuses the request."""

    def __init__(self) -> None:
        self.running: dict[Generation, Batch] = {}
        self._scheduler, self._all_streams = Scheduler(), Pool("a stream")
        # Pools go by a model's name and are never removed, so that their counts and limits still
        # hold for the requests that came before a reload.
        self._model_streams: dict[str, Pool] = {}
        # For each queued claim, a function that raises if a reload or shutdown has ruled it out.
        self._queued: dict[Claim, Callable[[], None]] = {}
        self._draining = False

    def configure(self, settings: ServerSettings, models: ModelRegistry, keyring: Keyring) -> None:
        """Set the limits. Running generations go on, even if the new limits are lower."""
        self._keyring, self._scheduler.max_queue = keyring, settings.max_queue
        self._all_streams.limit = settings.max_streams
        self._all_streams.reserved = keyring.reserved_streams()
        for name in (model.base_name for model in models.base_models):
            pool = self._model_streams.setdefault(name, Pool("a stream of its model"))
            pool.limit = models.max_streams.get(name, settings.max_streams)
            pool.reserved = keyring.reserved_streams(name)
        self._check_queue()

    def check(self) -> None:
        """Raise if the current request would now be refused, whatever it asks for."""
        if self._draining:
            raise BackendUnavailable(SHUTTING_DOWN)
        scheduler, context = self._scheduler, request_context.current()
        is_full = self._all_streams.room_for(context.caller) < 1 and scheduler.is_queue_full
        if is_full and not scheduler.giving_way(context, self._queued):
            raise Overloaded(QUEUE_FULL if scheduler.max_queue else GATEWAY_FULL)

    async def admit(self, batch: Batch, key_streams: KeyStreams | None) -> None:
        """Take streams for a batch, waiting in the queue if need be. `batch.close` must follow."""
        claim, needs = Claim(self._scheduler), self._needs(batch.generations)
        claims = dict.fromkeys(batch.generations, claim)
        batch.on_release = partial(self._release, batch, claims, key_streams)
        if batch.may_run_in_turns and any(p.room_for(claim.caller) < n for p, n in needs.items()):
            # Leave half of the streams to other requests.
            half = min(pool.most_for(claim.caller) for pool in needs) // 2
            batch.at_once = min(batch.size, max(int(half), 1))
        if key_streams:
            least = 1 if batch.may_run_in_turns else batch.size
            batch.at_once = await key_streams.hold(least, batch.at_once)
        first = batch.generations
        if batch.at_once < batch.size:
            first, needs = first[:1], self._needs(first[:1])
            batch.before_each = partial(self._take_turn, batch, claims)
        key = key_streams.key if key_streams else None
        check = partial(self._check_allowed, key, batch, claim, needs)
        check()
        if not claim.try_take(needs):
            await self._wait(claim, needs, batch, check)
        self.running.update(dict.fromkeys(first, batch))

    def drop_for(
        self, context: RequestContext, candidates: Container[RequestContext]
    ) -> RequestContext | None:
        """Refuse the queued candidate that must give way to a request, if any, and return it."""
        queued = (claim for claim in self._queued if claim.context in candidates)
        claim = self._scheduler.giving_way(context, queued)
        if claim:
            self._scheduler.refuse({claim: Overloaded(MEMORY_NEEDED)})
        return claim.context if claim else None

    def drain(self) -> None:
        """Refuse all new and queued requests, and let the running ones continue."""
        self._draining = True
        self._check_queue()

    def end_all(self) -> None:
        """End every running generation with an error that says the gateway is stopping."""
        for batch in set(self.running.values()):
            batch.fail(BackendUnavailable(SHUTTING_DOWN))

    def _check_queue(self) -> None:
        refusals = {}
        for claim, check in self._queued.items():
            try:
                check()
            except GatewayError as error:
                refusals[claim] = error.with_traceback(None)
        self._scheduler.refuse(refusals)

    def _needs(self, generations: Iterable[Generation]) -> Amounts:
        # The models' pools come first, so that a wait for a full model holds up no other model.
        needs: dict[Pool, int] = {}
        for generation in generations:
            pool = self._model_streams[generation.model.base_name]
            needs[pool] = needs.get(pool, 0) + 1
        return needs | {self._all_streams: sum(needs.values())}

    def _check_allowed(self, key: Key | None, batch: Batch, claim: Claim, needs: Amounts) -> None:
        if self._draining:
            raise BackendUnavailable(SHUTTING_DOWN)
        if key:
            self._keyring.check_still_allows(key, {each.model for each in batch.generations})
        for pool, count in reversed(list(needs.items())):
            # A request over a limit is invalid, not overloaded: no retry could help.
            if count > (most := pool.most_for(claim.caller)):
                is_all = pool is self._all_streams
                owner = "the gateway" if is_all else "its model"
                setting = "--max-streams" if is_all else "max_streams"
                less = ", less other keys' reserved_streams" if most < pool.limit else ""
                raise InvalidRequest(
                    f"This request asks for {count} generations, but {owner} runs at most "
                    f"{most:g} at once ({setting}{less}). Ask for fewer."
                )

    async def _wait(
        self, claim: Claim, needs: Amounts, batch: Batch, check: Callable[[], None]
    ) -> None:
        if not self._scheduler.max_queue:
            if self._all_streams.room_for(claim.caller) < needs[self._all_streams]:
                raise Overloaded(GATEWAY_FULL)
            # Name the model as the caller did, since its key may not see an adapter's base model.
            models = (each.model for each in batch.generations)
            full = (m for m in models if self._model_streams[m.base_name] is claim.awaited)
            name = next(full, batch.generations[0].model).names[0]
            raise Overloaded(f"The model {name} is at its max_streams. Try again shortly.")
        self._queued[claim] = check
        with ExitStack() as stack:
            stack.callback(self._queued.pop, claim)
            for name in {generation.model.base_name for generation in batch.generations}:
                stack.enter_context(metrics.QUEUED.labels(name).track_inprogress())
                stack.enter_context(metrics.QUEUE_SECONDS.labels(name).time())
            await claim.take(needs)
        if self._draining:
            claim.give_back()
            raise BackendUnavailable(SHUTTING_DOWN)

    async def _take_turn(
        self, batch: Batch, claims: dict[Generation, Claim], generation: Generation
    ) -> None:
        """Wait for a stream for one generation of a batch that runs in turns."""
        if generation not in self.running:
            claim = claims[generation] = Claim(self._scheduler, may_be_dropped=False)
            await claim.take(self._needs([generation]))
            self.running[generation] = batch

    def _release(
        self,
        batch: Batch,
        claims: Mapping[Generation, Claim],
        key_streams: KeyStreams | None,
        generation: Generation,
    ) -> None:
        if key_streams:
            key_streams.keep_at_most(batch.unfinished)
        if self.running.pop(generation, None):
            claims[generation].give_back(self._needs([generation]))
