"""The state that all the routes of one worker process share."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.requests import Request

from gateway import request_context
from gateway.api.common.body import LONG_BYTES, BodyReader, T
from gateway.api.common.reply import Reply, StreamedReply, UnstreamedReply
from gateway.api.common.responder import Responder
from gateway.config.settings import Settings
from gateway.errors import GatewayError
from gateway.generation.admission import Admission
from gateway.grammar.checker import GrammarChecker
from gateway.keys.keyring import Keyring
from gateway.keys.quotas import Quotas
from gateway.keys.store import LimitsStore
from gateway.model.registry import ModelRegistry


class AppContext:
    """Gives routes the served models, and runs every generating request in the same way."""

    def __init__(self, settings: Settings, models: ModelRegistry, keyring: Keyring) -> None:
        self.admission, self.bodies = Admission(), BodyReader(settings.body_budget_mib * 2**20)
        self.grammar_checker = GrammarChecker()
        self.quotas = Quotas(LimitsStore(settings.limits_store))
        self.open_requests: set[asyncio.Task[Any]] = set()
        self.configure(settings, models, keyring)

    def configure(self, settings: Settings, models: ModelRegistry, keyring: Keyring) -> None:
        """Apply a new config to later requests. Those in progress keep their key and models."""
        self.settings, self.all_models, self.keyring = settings, models, keyring
        self.admission.configure(settings, models)

    def models_for(self, request: Request) -> ModelRegistry:
        """The models that an authenticated request may see."""
        return request.auth.models if request.auth else self.all_models

    async def read(
        self, request: Request, translate: Callable[[ModelRegistry, dict[str, Any]], T]
    ) -> T:
        """Read and `translate` the JSON body of a request that generates nothing."""
        return await self.bodies.read(request, partial(translate, self.models_for(request)))

    async def reply(
        self, request: Request, translate: Callable[[ModelRegistry, dict[str, Any]], Responder]
    ) -> Reply:
        """`translate` a request's JSON body into a `Responder`, and return the HTTP response."""
        key, models = request.auth, self.models_for(request)
        request_context.current().route = request.scope["route"].path_format
        limits = key.settings if key else None
        # Check the concurrency and rate limits first, so that no refused request is tokenized.
        try:
            self.admission.check(limits, 1)
            if key:
                await self.quotas.admit(key.settings)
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
        reply = StreamedReply if responder.stream else UnstreamedReply
        return reply(responder, key, self.admission, self.quotas, self.grammar_checker)


def _note_model(request: Request, models: ModelRegistry, body: dict[str, Any] | None) -> None:
    """Look up a refused request's model, so that its log line has it. `body` is None if unread."""
    name = request.path_params.get("name") or (body or {}).get("model")
    if not request_context.current().model_name and (name or body is not None or len(models) == 1):
        with suppress(GatewayError):
            models.named(name)
