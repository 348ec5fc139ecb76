"""Scoring a prompt's own tokens, in a request of its own before the generation.

A streamed request would be sent the prompt's logits again with every token.
"""

import asyncio
from collections.abc import Sequence

from gateway.errors import GatewayError
from gateway.generation.leg import Ending, Leg
from gateway.model.model import Model
from gateway.observability.telemetry import RequestTelemetry
from gateway.request import Request, Rules, TokenScore
from gateway.stream import Token


class PromptScoring:
    """Gets a prompt's log probabilities from a one-token request. The constructor may refuse it."""

    def __init__(self, model: Model, request: Request) -> None:
        scoring = Request(
            prompt_ids=request.prompt_ids,
            prompt_text=request.prompt_text,
            rules=Rules(max_new_tokens=1),
            prompt_logprobs=request.prompt_logprobs,
            adapter=request.adapter,
            field_names=request.field_names,
        )
        self._model, self._leg = model, Leg(model, scoring)

    async def run(self, telemetry: RequestTelemetry) -> Sequence[TokenScore]:
        """The score of each token but the first, which nothing predicts."""
        ended: asyncio.Future[Ending] = asyncio.Future()

        def deliver(_: list[Token], ending: Ending | None) -> None:
            if ending is not None and not ended.done():
                ended.set_result(ending)

        model, tokens = self._model, len(self._leg.request.prompt_ids)
        async with model.logits_budget.holding(tokens, model.max_scored_tokens or tokens):
            self._leg.start(telemetry, deliver)
            try:
                ending = await ended
            finally:
                self._leg.cancel()
        if isinstance(ending, GatewayError):
            raise ending
        return self._leg.prompt_scores
