"""Replies that run a batch for as long as the client stays, in any wire format."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.api.encoding import json_response
from gateway.api.errors import error_response
from gateway.api.middleware import SERVERS_SEND
from gateway.errors import GatewayError
from gateway.generation.admission import Admission
from gateway.generation.batch import Batch, Update
from gateway.generation.generation import Ending, Generation
from gateway.generation.watchdog import Watchdog
from gateway.stream import Token

COMMENT_AFTER_S = 15
COMMENT = b": waiting\n\n"
EVENT_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


class Result(NamedTuple):
    tokens: list[Token]
    ending: Ending

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)


class Call(ABC):
    """One HTTP call's generations, and how its wire format shows them."""

    generations: Sequence[Generation]
    stream: bool
    fails_as_one = True  # One generation's error ends the others, and is the call's error.

    def blame(self, position: int) -> AbstractContextManager[None]:
        """Makes a refusal that is raised inside it say which generation it is about."""
        return nullcontext()

    @abstractmethod
    def events(self, update: Update) -> bytes: ...

    @abstractmethod
    def body(self, results: list[Result]) -> Any:
        """The unstreamed reply. It has no errors to show, if the call fails as one."""


class Reply(Response):
    def __init__(self, call: Call, admission: Admission) -> None:
        super().__init__()
        self._call, self._admission = call, admission
        self._client_left = False
        self._batch: Batch | None = None
        self._error: GatewayError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watching = asyncio.create_task(self._notice_leaving(receive))
        try:
            batch = self._batch = await self._start()
            run = (
                self._stream(batch, scope, send)
                if self._call.stream
                else self._collect(batch, scope)
            )
            # In a task of its own, a token wakes one coroutine and not the framework's twenty.
            if response := await asyncio.create_task(run):
                await response(scope, receive, send)
        finally:
            watching.cancel()
            self._close()

    async def _start(self) -> Batch:
        generations = self._call.generations
        for position, generation in enumerate(generations):
            self._admission.check(len(generations))
            with self._call.blame(position):
                await generation.check_grammar()
            if self._client_left:
                raise ClientDisconnect
        return self._admission.start(generations)

    def _close(self) -> None:
        if self._batch:
            self._batch.close()

    async def _collect(self, batch: Batch, scope: Scope) -> Response:
        tokens: list[list[Token]] = [[] for _ in self._call.generations]
        results: dict[int, Result] = {}
        while len(results) < len(tokens):
            await batch.news()
            for update in self._take(batch):
                tokens[update.position] += update.tokens
                if update.ending is not None:
                    results[update.position] = Result(tokens[update.position], update.ending)
            if self._error:
                return error_response(scope["path"], self._error, results[update.position].text)
        return json_response(self._call.body([results[position] for position in sorted(results)]))

    async def _stream(self, batch: Batch, scope: Scope, send: Send) -> Response | None:
        """Sends the stream, or returns the error to send in its place."""
        silence = Watchdog(COMMENT_AFTER_S, batch.wake)
        try:
            # The headers wait, so that an early error comes with its own status.
            await batch.news()
            updates = self._take(batch)
            if self._error and not any(update.tokens for update in updates):
                return error_response(scope["path"], self._error)
            await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
            send_past_middleware: Send = scope[SERVERS_SEND]
            while not batch.over:
                # A token that is held back may have no event, and then the client hears nothing.
                if body := b"".join(map(self._call.events, updates)) if updates else COMMENT:
                    await send_past_middleware(
                        {"type": "http.response.body", "body": body, "more_body": True}
                    )
                    silence.reset()
                await batch.news()
                updates = self._take(batch)
            body = b"".join(map(self._call.events, updates))
            await send({"type": "http.response.body", "body": body})
            return None
        finally:
            silence.cancel()

    def _take(self, batch: Batch) -> list[Update]:
        updates = batch.take()
        if self._client_left:
            raise ClientDisconnect
        for update in updates:
            if isinstance(update.ending, GatewayError) and self._call.fails_as_one:
                self._error = update.ending
                batch.close()
                return updates[: updates.index(update) + 1]
        return updates

    async def _notice_leaving(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._close()
