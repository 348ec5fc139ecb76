from collections.abc import Callable
from typing import Any

from starlette.requests import Request

from gateway.api.http.body import BodyReader
from gateway.api.http.reply import Reply, StreamedReply, WholeReply
from gateway.api.http.responder import Responder
from gateway.generation.admission import Admission
from gateway.model.registry import ModelRegistry
from gateway.observability import telemetry


class AppContext:
    """What every route of a worker shares, and the one way from a body to a reply."""

    def __init__(self, models: ModelRegistry, admission: Admission) -> None:
        self.models, self.admission, self.bodies = models, admission, BodyReader()

    async def reply(
        self, request: Request, read: Callable[[ModelRegistry, dict[str, Any]], Responder]
    ) -> Reply:
        telemetry.route.set(request.scope["route"].path_format)
        self.admission.check(1)  # A full gateway should not first tokenize what it will refuse.
        call = await self.bodies.read(request, lambda body: read(self.models, body))
        return (StreamedReply if call.stream else WholeReply)(call, self.admission)
