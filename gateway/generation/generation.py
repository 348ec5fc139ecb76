"""One prompt's run to exactly one ending, which metrics, logs and admission count as one."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from gateway.errors import GatewayError, InternalError
from gateway.generation.leg import Deliver, Ending, Leg
from gateway.generation.prompt_scoring import PromptScoring
from gateway.model.model import Model
from gateway.observability.telemetry import RequestTelemetry
from gateway.request import Request, TokenScore
from gateway.stream import Finish, Token
from gateway.stream.events import NO_ID

log = logging.getLogger(__name__)


class Generation:
    """Runs one `Request` as a single `Leg`, and reports it to telemetry.

    The constructor tokenizes the stops and may refuse the request. It does no I/O, so it can run on
    a thread. Every other method must be called on the event loop.
    """

    def __init__(self, model: Model, request: Request) -> None:
        self.request, self.model = request, model
        self.prompt_scores: Sequence[TokenScore] = ()
        self._scoring: PromptScoring | None = None
        # Runs until the output's own request is sent, if anything must come before that.
        self._waiting: asyncio.Task[None] | None = None
        self._ended: asyncio.Future[None] | None = None
        if request.prompt_logprobs is not None:
            self._scoring = PromptScoring(model, request)
            self.request = replace(request, prompt_logprobs=None)
        self._leg = Leg(model, self.request)

    async def prepare(self) -> None:
        """Refuse a request that could harm the backend. This must be called before `start`."""
        await self._leg.prepare()

    @property
    def scores_prompt(self) -> bool:
        return self._scoring is not None

    @property
    def embedding(self) -> NDArray[Any] | None:
        return self._leg.embedding

    @property
    def generated_tokens(self) -> int:
        return self._leg.generated_tokens

    @property
    def sending(self) -> asyncio.Future[None] | None:
        return self._leg.sending

    def start(self, deliver: Deliver) -> None:
        """Send the request. `deliver` gets tokens as they come, and one ending with the last."""
        model, self._deliver = self.model, deliver
        prompt_tokens = len(self.request.prompt_ids)
        self._telemetry = RequestTelemetry(model.names[0], model.metrics, prompt_tokens)
        if self._scoring or (self.request.top_logprobs and model.max_scored_tokens):
            self._waiting = self._task_with_logits = asyncio.create_task(self._run_with_logits())
        else:
            self._run()

    def cancel(self) -> None:
        """Stop without delivering an ending, because the client is no longer reading."""
        if self._waiting:
            self._waiting.cancel()
        else:
            self._cancel()
        self._free_logits()
        self._telemetry.end(None)

    def fail(self, error: GatewayError) -> None:
        """End with an error, after delivering any text that was held back."""
        if self._waiting:
            self._waiting.cancel()
            self._pass_on([], error)
        else:
            self._fail(error)

    async def _run_with_logits(self) -> None:
        """Score the prompt, and then generate while holding a share of the budget for logits."""
        model, request = self.model, self.request
        try:
            if self._scoring:
                self.prompt_scores = await self._scoring.run(self._telemetry)
            if request.only_scores_prompt:
                finish = Finish("length", "", 0, None, len(request.prompt_ids))
                self._pass_on([Token(NO_ID, "")], finish)
                return
            tokens = request.rules.max_new_tokens if request.top_logprobs else 0
            async with model.logits_budget.holding(tokens, model.max_scored_tokens or tokens):
                self._waiting, self._ended = None, asyncio.Future()
                self._run()
                await self._ended
        except GatewayError as error:
            self._pass_on([], error)
        except Exception:
            log.exception("Unexpected error before a generation")
            self._pass_on([], InternalError())

    def _free_logits(self) -> None:
        if self._ended and not self._ended.done():
            self._ended.set_result(None)

    def _run(self) -> None:
        self._leg.start(self._telemetry, self._pass_on)

    def _cancel(self) -> None:
        self._leg.cancel()

    def _fail(self, error: GatewayError) -> None:
        self._leg.fail(error)

    def _pass_on(self, tokens: list[Token], ending: Ending | None) -> None:
        try:
            if ending is not None:
                if isinstance(ending, Finish) and self._telemetry.cached_tokens is not None:
                    ending = replace(ending, cached_tokens=self._telemetry.cached_tokens)
                self._free_logits()
                self._telemetry.end(ending)
        finally:
            self._deliver(tokens, ending)
