"""The base of the HTTP responses that run a request's generations while its client is there.

Updates are pushed to a reply by plain function calls. The request's asyncio task sleeps from the
headers to the end of the body, so a token wakes neither that task nor any middleware.
"""

import asyncio
from abc import ABC, abstractmethod
from contextlib import closing
from dataclasses import replace
from time import monotonic
from typing import NamedTuple

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway import request_context
from gateway.api.common.budget import BodyBudget
from gateway.api.common.disconnects import watch_for_disconnect
from gateway.api.common.responder import Responder
from gateway.errors import GatewayError
from gateway.generation.admission import Admission
from gateway.generation.batch import Batch
from gateway.generation.update import Update
from gateway.grammar.checker import GrammarChecker
from gateway.keys.meter import Meter
from gateway.keys.quotas import Quotas
from gateway.keys.streams import KeyStreams
from gateway.stream import Finish


class Services(NamedTuple):
    """The parts of a worker that every reply uses."""

    admission: Admission
    quotas: Quotas
    grammar_checker: GrammarChecker
    budget: BodyBudget


class Reply(Response, ABC):
    """Prepares and runs a request's generations, and cancels them if the client leaves."""

    def __init__(
        self, responder: Responder, key_streams: KeyStreams | None, services: Services
    ) -> None:
        super().__init__()
        self._responder, self._services = responder, services
        self._key_streams, self._key = key_streams, key_streams.key if key_streams else None
        self._batch = Batch(responder.generations, may_run_in_turns=responder.may_run_in_turns)
        # The generation error that ends the whole request, if `fails_fast` is set.
        self._error: GatewayError | None = None
        self._client_left = False
        self._preparing: asyncio.Timeout | None = None
        self._done: asyncio.Future[None] = asyncio.Future()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        leaving = watch_for_disconnect(scope)
        if leaving.done():
            raise ClientDisconnect
        leaving.add_done_callback(self._on_client_left)
        try:
            await self._prepare_and_queue()
            await self._respond(scope, receive, send)
        finally:
            leaving.remove_done_callback(self._on_client_left)
            self._batch.close()

    @abstractmethod
    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    @abstractmethod
    def _on_update(self, position: int, update: Update) -> None: ...

    async def _prepare_and_queue(self) -> None:
        """Prepare each generation, and then wait in the admission queue for free stream slots.

        A client's disconnect cancels either step.
        """
        context, admission = request_context.current(), self._services.admission
        try:
            async with asyncio.timeout(None) as self._preparing:
                context.phase_starts["grammar"] = monotonic()
                for position, generation in enumerate(self._batch.generations):
                    admission.check()
                    with self._responder.error_context(position):
                        await generation.prepare(self._services.grammar_checker)
                context.phase_starts["queue"] = monotonic()
                await admission.admit(self._batch, self._key_streams)
        except TimeoutError:
            raise ClientDisconnect from None
        finally:
            self._preparing = None
        self._raise_if_client_left()

    def _running(self) -> closing[Batch]:
        if self._key:
            for model in {generation.model.names[0] for generation in self._batch.generations}:
                self._key.metrics(model).requests.inc()
        self._batch.start(self._on_update, self._meter_for)
        return closing(self._batch)

    def _meter_for(self, position: int) -> Meter | None:
        if not self._key:
            return None
        responder, generation = self._responder, self._batch.generations[position]
        return Meter(
            self._key,
            self._services.quotas,
            generation.model.names[0],
            len(generation.request.prompt_ids),
            has_prompt=position % responder.choices_per_prompt == 0,
            has_output=responder.reports_output,
        )

    def _on_ending(self, position: int, update: Update) -> None:
        """Handle a generation's last update before rendering, and end the reply if it is over."""
        if isinstance(update.ending, Finish) and self._key and not self._key.is_alone:
            # A hit in a cache that keys share would tell one of them about another's prompt.
            dialects = self._batch.generations[position].model.fleet.dialects
            if not dialects or any("cache_salt" in dialect.missing for dialect in dialects):
                update.ending = replace(update.ending, cached_tokens=None)
        if isinstance(update.ending, GatewayError) and self._responder.fails_fast:
            self._error = update.ending
        if (self._error or self._batch.is_done) and not self._done.done():
            self._done.set_result(None)

    def _raise_if_client_left(self) -> None:
        if self._client_left:
            raise ClientDisconnect

    def _on_client_left(self, _: asyncio.Future[None]) -> None:
        if not self._done.done():
            self._client_left = True
            self._done.set_result(None)
            if self._preparing:
                self._preparing.reschedule(0)
