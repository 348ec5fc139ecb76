"""The state that all the routes of one worker process share."""

from collections.abc import Callable
from typing import Any

from starlette.requests import Request

from gateway.api.http.body import BodyReader
from gateway.api.http.reply import Reply, StreamedReply, UnstreamedReply
from gateway.api.http.responder import Responder
from gateway.errors import BackendUnavailable, UnknownModel
from gateway.generation.admission import Admission
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.observability import telemetry
from gateway.settings import ServerSettings


class AppContext:
    """Gives routes the served models, and runs every generating request in the same way."""

    def __init__(self, settings: ServerSettings, models: ModelRegistry) -> None:
        self.settings, self.models = settings, models
        self.admission, self.bodies = Admission(settings.max_streams), BodyReader()

    def check_ready(self, find_model: Callable[[], Model]) -> None:
        """Raise unless a model has a ready replica. This is for the routes that need no key."""
        try:
            find_model().fleet.ready_replica()
        except UnknownModel:
            raise UnknownModel("There is no such model. GET /info lists them.") from None
        except BackendUnavailable:
            if not self.settings.api_key:  # Then anyone may ask /info for the reason anyway.
                raise
            raise BackendUnavailable("The model is not ready. GET /info says why.") from None

    async def reply(
        self, request: Request, translate: Callable[[ModelRegistry, dict[str, Any]], Responder]
    ) -> Reply:
        """Read the request's JSON body, `translate` it, and return the reply that will run it."""
        telemetry.route.set(request.scope["route"].path_format)
        self.admission.check(1)  # If the gateway is full, refuse before spending time to tokenize.
        responder = await self.bodies.read(request, lambda body: translate(self.models, body))
        return (StreamedReply if responder.stream else UnstreamedReply)(responder, self.admission)
