"""Replies that run a batch for as long as the client stays, in any wire format."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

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


class Call(Protocol):
    """One HTTP call's generations, and how its wire format shows them."""

    generations: Sequence[Generation]
    stream: bool

    def blame(self, position: int) -> AbstractContextManager[None]:
        """Makes a refusal that is raised inside it say which generation it is about."""

    def early_error(self, first: Update) -> Response | None:
        """The reply to give in place of a stream that would start with `first`."""

    def events(self, update: Update) -> bytes: ...

    def response(self, results: list[Result]) -> Response:
        """The unstreamed reply, from the generations' results in order."""


class Reply(Response):
    def __init__(self, call: Call, admission: Admission) -> None:
        super().__init__()
        self._call, self._admission = call, admission
        self._client_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for position, generation in enumerate(self._call.generations):
            with self._call.blame(position):
                await generation.check_grammar()
        batch = self._admission.start(self._call.generations)
        watching = asyncio.create_task(self._notice_leaving(batch, receive))
        try:
            response = await (
                self._stream(batch, send) if self._call.stream else self._collect(batch)
            )
            if response:
                await response(scope, receive, send)
        finally:
            watching.cancel()
            batch.close()

    async def _collect(self, batch: Batch) -> Response:
        tokens: list[list[Token]] = [[] for _ in self._call.generations]
        results: dict[int, Result] = {}
        while len(results) < len(tokens):
            for position, new, ending in await self._updates(batch):
                tokens[position] += new
                if ending is not None:
                    results[position] = Result(tokens[position], ending)
        return self._call.response([results[position] for position in sorted(results)])

    async def _stream(self, batch: Batch, send: Send) -> Response | None:
        silence = Watchdog(COMMENT_AFTER_S, batch.wake)
        try:
            # The headers wait, so that an early error comes with its own status.
            updates = await self._updates(batch)
            if updates and (error := self._call.early_error(updates[0])):
                return error
            await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
            while True:
                body = b"".join(map(self._call.events, updates)) or COMMENT
                more = not batch.over
                await send({"type": "http.response.body", "body": body, "more_body": more})
                if not more:
                    return None
                silence.reset()
                updates = await self._updates(batch)
        finally:
            silence.cancel()

    async def _updates(self, batch: Batch) -> list[Update]:
        updates = await batch.updates()
        if self._client_left:
            raise ClientDisconnect
        return updates

    async def _notice_leaving(self, batch: Batch, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        batch.close()
