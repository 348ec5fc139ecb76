"""One prompt's run to exactly one ending, which metrics, logs and admission count as one."""

import asyncio
from dataclasses import replace

from gateway.errors import GatewayError
from gateway.generation.leg import Deliver, Ending, Leg
from gateway.model.model import Model
from gateway.observability.telemetry import RequestTelemetry
from gateway.request import Request
from gateway.stream import Finish, Token


class Generation:
    """Runs one `Request` as a single `Leg`, and reports it to telemetry.

    The constructor tokenizes the stops and may refuse the request. It does no I/O, so it can run on
    a thread. Every other method must be called on the event loop.
    """

    def __init__(self, model: Model, request: Request) -> None:
        self.request, self._model = request, model
        self._leg = Leg(model, request)

    async def prepare(self) -> None:
        """Refuse a request that could harm the backend. This must be called before `start`."""
        await self._leg.prepare()

    @property
    def model_name(self) -> str:
        return self._model.names[0]

    @property
    def generated_tokens(self) -> int:
        return self._leg.generated_tokens

    @property
    def sending(self) -> asyncio.Future[None] | None:
        return self._leg.sending

    def start(self, deliver: Deliver) -> None:
        """Send the request. `deliver` gets tokens as they come, and one ending with the last."""
        model, self._deliver = self._model, deliver
        prompt_tokens = len(self.request.prompt_ids)
        self._telemetry = RequestTelemetry(model.names[0], model.metrics, prompt_tokens)
        self._run()

    def cancel(self) -> None:
        """Stop without delivering an ending, because the client is no longer reading."""
        self._leg.cancel()
        self._telemetry.end(None)

    def fail(self, error: GatewayError) -> None:
        """End with an error, after delivering any text that was held back."""
        self._leg.fail(error)

    def _run(self) -> None:
        self._leg.start(self._telemetry, self._pass_on)

    def _pass_on(self, tokens: list[Token], ending: Ending | None) -> None:
        try:
            if ending is not None:
                if isinstance(ending, Finish) and self._telemetry.cached_tokens is not None:
                    ending = replace(ending, cached_tokens=self._telemetry.cached_tokens)
                self._telemetry.end(ending)
        finally:
            self._deliver(tokens, ending)
