"""A reply that is collected in memory, within a limit, and sent as one JSON body."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from starlette.types import Receive, Scope, Send

from gateway import request_context
from gateway.api.common.budget import NO_MEMORY
from gateway.api.common.encoding import LongJsonResponse, json_pieces
from gateway.api.common.reply import Reply
from gateway.api.common.responder import Result
from gateway.api.common.router import envelope_for
from gateway.errors import GatewayError, Overloaded, TooLarge
from gateway.generation.update import Update

T = TypeVar("T")

# A reply's size is counted in values: a token, a log probability, or 12 numbers of an embedding.
# Each takes about 300 bytes of memory, which is as much as 16 bytes of a request's body do.
NUMBERS_PER_VALUE, BUDGET_BYTES_PER_VALUE = 12, 16
MAX_VALUES = 1_000_000
# How many values a reply may have outside the body budget. The number of its generations does not
# raise this, because a reply outlasts their streams for as long as its client takes to read it.
FREE_VALUES = 4096
RENDERED_INLINE_VALUES = 256  # A longer reply is rendered on a thread.
TOO_LARGE = (
    f"The reply is over the limit of {MAX_VALUES:,} tokens and log probabilities, or "
    f"{MAX_VALUES * NUMBERS_PER_VALUE:,} numbers of embeddings. Stream it, or ask for less."
)


class UnstreamedReply(Reply):
    """Collects every update, and answers with one JSON body."""

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        results = self._results = [Result() for _ in self._batch.generations]
        self._values, self._context = 0, request_context.current()
        # How many values the reply may have before it must ask for more of the budget.
        self._room = min(FREE_VALUES, MAX_VALUES)
        with self._running():
            await self._done
        self._raise_if_client_left()
        if self._error:
            text = next((result.text for result in results if result.ending is self._error), None)
            await envelope_for(scope).response(self._error, text)(scope, receive, send)
            return
        content = await self._render(self._responder.body, results)
        await self._responder.conclude()
        response = LongJsonResponse(await self._render(json_pieces, content))
        results.clear()
        self._services.budget.hold_json(response)
        await response(scope, receive, send)

    async def _render(self, function: Callable[[Any], T], argument: Any) -> T:
        is_short = self._values <= RENDERED_INLINE_VALUES
        return function(argument) if is_short else await asyncio.to_thread(function, argument)

    def _on_update(self, position: int, update: Update) -> None:
        if self._done.done():
            return
        self._values += 1 + len(update.token.top_logprobs) if update.token else _values_in(update)
        if self._values > self._room and (error := self._make_room()):
            self._error = error
            self._done.set_result(None)
            return
        if update.ending is not None:
            self._on_ending(position, update)
        self._results[position].add(update)

    def _make_room(self) -> GatewayError | None:
        if self._values > MAX_VALUES:
            return TooLarge(TOO_LARGE)
        self._room = min(self._values + FREE_VALUES, MAX_VALUES)
        size = (self._room - FREE_VALUES) * BUDGET_BYTES_PER_VALUE
        fits = self._services.budget.hold_reply(self._context, size)
        return None if fits else Overloaded(NO_MEMORY)


def _values_in(update: Update) -> int:
    numbers = 0 if update.embedding is None else update.embedding.size
    scores = sum(1 + len(score.top_logprobs) for score in update.prompt_scores)
    return numbers // NUMBERS_PER_VALUE + scores
