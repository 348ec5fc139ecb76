"""The state that all the routes of one worker process share."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from starlette.requests import Request

from gateway import request_context
from gateway.api.common.body import LONG_BYTES, BodyReader, T
from gateway.api.common.budget import BodyBudget
from gateway.api.common.encoding import LongJsonResponse
from gateway.api.common.reply import Reply, Services
from gateway.api.common.responder import Responder
from gateway.api.common.streamed_reply import StreamedReply
from gateway.api.common.unstreamed_reply import UnstreamedReply
from gateway.config.settings import Settings
from gateway.errors import GatewayError
from gateway.generation.admission import Admission
from gateway.grammar.checker import GrammarChecker
from gateway.keys.keyring import Key, Keyring
from gateway.keys.quotas import Quotas
from gateway.keys.streams import KeyStreams
from gateway.model.registry import ModelRegistry
from gateway.request_context import RequestContext
from gateway.store.stores import Stores


class AppContext:
    """Gives routes the served models, and runs every generating request in the same way."""

    def __init__(
        self, settings: Settings, models: ModelRegistry, keyring: Keyring, store: Path | None
    ) -> None:
        """`store` is the socket of the parent process's embedded store, with several workers."""
        self.admission, self.grammar_checker = Admission(), GrammarChecker()
        self.stores = Stores(settings, store)
        self.quotas = Quotas(self.stores.embedded, self.stores.counts)
        budget = BodyBudget(settings.body_budget_mib * 2**20, self.admission)
        self.bodies = BodyReader(budget)
        self._services = Services(self.admission, self.quotas, self.grammar_checker, budget)
        self.open_requests: set[RequestContext] = set()
        self.configure(settings, models, keyring)

    def configure(self, settings: Settings, models: ModelRegistry, keyring: Keyring) -> None:
        """Apply a new config to later requests. Those that are running keep their key and model."""
        self.settings, self.all_models, self.keyring = settings, models, keyring
        self.admission.configure(settings, models, keyring)
        self.bodies.budget.configure(settings)
        self.stores.configure(settings)

    def models_for(self, request: Request) -> ModelRegistry:
        """The models that an authenticated request may see."""
        return request.auth.models if request.auth else self.all_models

    async def read(
        self, request: Request, translate: Callable[[ModelRegistry, dict[str, Any]], T]
    ) -> T:
        """Read and `translate` the JSON body of a request that generates nothing."""
        models = self.models_for(request)
        if request.auth:
            await self.quotas.admit(request.auth.settings)
        result = await self.bodies.read(request, partial(translate, models))
        if isinstance(result, LongJsonResponse):
            self.bodies.budget.hold_json(result)
        return result

    async def reply(
        self, request: Request, translate: Callable[[ModelRegistry, dict[str, Any]], Responder]
    ) -> Reply:
        """`translate` a request's JSON body into a `Responder`, and return the HTTP response."""
        key, models, context = request.auth, self.models_for(request), request_context.current()
        context.route = request.scope["route"].path_format
        # Check the concurrency and rate limits first, so that no refused request is tokenized.
        try:
            key_streams = await self._check_limits(key)
        except GatewayError:
            if len(models) > 1 and 0 < int(request.headers.get("content-length", 0)) <= LONG_BYTES:
                with suppress(GatewayError):
                    await self.bodies.read(request, partial(_note_model, request, models))
            else:
                _note_model(request, models, None)
            raise

        def translate_noting_model(body: dict[str, Any]) -> Responder:
            try:
                return translate(models, body)
            except GatewayError:
                _note_model(request, models, body)
                raise

        responder = await self.bodies.read(request, translate_noting_model)
        context.fleets = {generation.model.fleet for generation in responder.generations}
        reply = StreamedReply if responder.stream else UnstreamedReply
        return reply(responder, key_streams, self._services)

    async def _check_limits(self, key: Key | None) -> KeyStreams | None:
        if not key:
            self.admission.check()
            return None
        streams = KeyStreams(key, self.stores.embedded)
        request_context.current().on_end.append(partial(streams.keep_at_most, 0))
        try:
            self.admission.check()
            await streams.hold(1, 1)
        except GatewayError:
            # This request does not count. If a quota is used up too, its longer wait is reported.
            await self.quotas.admit(key.settings, requests=0)
            raise
        await self.quotas.admit(key.settings)
        return streams


def _note_model(request: Request, models: ModelRegistry, body: dict[str, Any] | None) -> None:
    """Look up a refused request's model, so that its log line has it. `body` is None if unread."""
    name = request.path_params.get("name") or (body or {}).get("model")
    if not request_context.current().model_name and (name or body is not None or len(models) == 1):
        with suppress(GatewayError):
            models.named(name)
