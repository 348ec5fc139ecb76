"""The state that all the routes of one worker process share."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.requests import Request

from gateway.api.common.auth import current_key
from gateway.api.common.body import LONG_BYTES, BodyReader
from gateway.api.common.reply import Reply, StreamedReply, UnstreamedReply
from gateway.api.common.responder import Responder
from gateway.config.settings import Settings
from gateway.errors import GatewayError
from gateway.generation.admission import Admission
from gateway.keys.keyring import Key, Keyring
from gateway.keys.quotas import Quotas
from gateway.keys.store import LimitsStore
from gateway.model.registry import ModelRegistry
from gateway.observability import request_record


class AppContext:
    """Gives routes the served models, and runs every generating request in the same way."""

    def __init__(self, settings: Settings, models: ModelRegistry, keyring: Keyring) -> None:
        self.admission, self.bodies = Admission(), BodyReader()
        self.quotas = Quotas(LimitsStore(settings.limits_store))
        self.open_requests: set[asyncio.Task[Any]] = set()
        self.configure(settings, models, keyring)

    def configure(self, settings: Settings, models: ModelRegistry, keyring: Keyring) -> None:
        """Set what new requests get. An open one keeps the key and the models that it has."""
        self.settings, self.all_models, self.keyring = settings, models, keyring
        self.admission.configure(settings, models)

    @property
    def models(self) -> ModelRegistry:
        """The models that the current request may see."""
        key = current_key.get()
        return key.models if key else self.all_models

    async def reply(
        self, request: Request, translate: Callable[[ModelRegistry, dict[str, Any]], Responder]
    ) -> Reply:
        """Read the request's JSON body, `translate` it, and return the reply that will run it."""
        record, key, models = request_record.current(), current_key.get(), self.models
        record.route = request.scope["route"].path_format
        limits = key.settings if key else None
        try:  # Refuse before spending time to tokenize.
            self.admission.check(limits, 1)
            if key:
                await self.quotas.admit(key.settings)
                record.charge = partial(self._charge, key)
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
        return reply(responder, self.admission, key)

    def _charge(self, key: Key, model: str, input_tokens: int, output_tokens: int) -> None:
        key.metrics[model].input_tokens.inc(input_tokens)
        key.metrics[model].output_tokens.inc(output_tokens)
        self.quotas.charge(key.settings, input_tokens + output_tokens)


def _note_model(request: Request, models: ModelRegistry, body: dict[str, Any] | None) -> None:
    """Look up a refused request's model, so that its log line has it. `body` is None if unread."""
    name = request.path_params.get("name") or (body or {}).get("model")
    if not request_record.current().model and (name or body is not None or len(models) == 1):
        with suppress(GatewayError):
            models.named(name)
