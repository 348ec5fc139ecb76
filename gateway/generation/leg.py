"""One request's run on the backend, with its timeouts and failover.

A leg is in one `State` at a time. These events move it:

| event            | in SENT                   | in STREAMING       | in AWAITING_END          |
|------------------|---------------------------|--------------------|--------------------------|
| a chunk          | STREAMING, AWAITING_END   | stays, AWAITING_END| stays, or ENDED          |
|                  | or ENDED                  | or ENDED           |                          |
| a failure        | a retry, or ENDED         | a resume, or ENDED | ENDED, with the error    |
| a timeout        | another replica, or ENDED | ENDED              | ENDED, with the `Finish` |
| a frozen replica | another replica, or stays | stays              | stays                    |
| `close`          | ENDED                     | ENDED              | ENDED                    |

`run` takes a leg from NEW to SENT. On ENDED its RPC and its timer are stopped, so no event follows.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from time import monotonic

from gateway.errors import (
    BackendError,
    BackendTimeout,
    GatewayError,
    InternalError,
    PromptTooLong,
)
from gateway.generation.failover import Failover
from gateway.generation.update import Ending, Update
from gateway.generation.watchdog import Watchdog
from gateway.model.model import Model
from gateway.observability.telemetry import GenerationTelemetry
from gateway.request import GenerateRequest, Request
from gateway.stream import Finish, Next, StopOverrun, Stream, Token
from gateway.tokenizer.escaping import separators_in
from gateway.triton.chunks import Chunk, IdChunk, PromptChunk
from gateway.triton.replica import Replica
from gateway.triton.tokenizer_check import wrong_tokenizer

log = logging.getLogger(__name__)

# After a stop word, how long the backend has to show whether it ended or kept generating.
WAIT_FOR_END_S = 2.0
# No vocabulary has a token id this high, so it shows a faulty engine and not a wrong tokenizer.
IMPOSSIBLE_ID = 2**20


class State(Enum):
    """The progress of a leg, which is one request to the backend."""

    NEW = auto()
    SENT = auto()  # The request has gone to a replica, which has not responded yet.
    STREAMING = auto()
    AWAITING_END = auto()  # The output ends in a stop word, so the backend should end too.
    ENDED = auto()


class Leg:
    """Runs one `Request` on the backend, to exactly one ending.

    The constructor tokenizes the stops and does no I/O, so it can run on a thread. Every other
    method must be called on the event loop.
    """

    def __init__(
        self, model: Model, request: Request, replica: Replica | None = None, tokens_before: int = 0
    ) -> None:
        """`replica` ran this reply's earlier requests, which generated `tokens_before` tokens."""
        self.request, self.replica, self._model = request, replica, model
        self._stream = _stream_for(model, request) if isinstance(request, GenerateRequest) else None
        self.state = State.NEW
        self._tokens_before = self.generated_tokens = tokens_before
        self.cached_tokens: int | None = None
        self._last_tokens: list[Token] = []  # The final tokens, kept for `close` to return.
        self._timeouts = 0  # How many times --token-timeout has passed on the current replica.

    @property
    def sending(self) -> asyncio.Future[None] | None:
        """Until the first response, a future that resolves once gRPC has taken the request."""
        return self._failover.sending if self.state is State.SENT else None

    async def run(
        self, on_tokens: Callable[[list[Token]], None], telemetry: GenerationTelemetry
    ) -> Update:
        """Send the backend request, pass its tokens to `on_tokens`, and return its last update.

        Call `close` afterwards. If `close` ends the request early, the update has no ending.
        """
        self._failover = Failover(self._model, self.request, self._stream, self.replica, telemetry)
        await self._failover.encode_ahead()
        self._on_tokens, self._telemetry = on_tokens, telemetry
        self._result: asyncio.Future[Update] = asyncio.Future()
        self._watchdog = Watchdog(self._model.settings.token_timeout, self.on_timeout)
        self.state = State.SENT
        if error := self._failover.send(self):
            self._end(error)
        try:
            return await self._result
        finally:
            # Break the reference cycle through the callback, which would keep the prompt in memory.
            del self._on_tokens

    def close(self) -> list[Token]:
        """End the backend request if it is running. Returns its last tokens and held-back text."""
        if self.state not in (State.NEW, State.ENDED):
            self._end(None)
        tokens, self._last_tokens = self._last_tokens, []
        return tokens + (self._stream.abort() if self._stream else [])

    def on_chunk(self, chunk: Chunk) -> None:
        if self.state is State.SENT:
            self.cached_tokens = chunk.cached_tokens
            self._telemetry.on_cached_tokens(chunk.cached_tokens)
        if isinstance(chunk, PromptChunk):
            self._telemetry.on_tokens([], 0)
            finish = Finish("length", "", 0, None, len(self.request.prompt_ids))
            self._end(finish, Update(prompt_scores=chunk.scores, embedding=chunk.embedding))
            return
        stream = self._stream
        assert stream
        # After a resume, the backend's count of the prompt would include the output so far.
        if chunk.prompt_tokens and not self._failover.has_resumed:
            stream.prompt_tokens = chunk.prompt_tokens
        if not isinstance(chunk, IdChunk):
            step = stream.feed_text(
                chunk.text, tokens=chunk.tokens, final=chunk.final, reason=chunk.reason
            )
        elif chunk.ids and max(chunk.ids) >= self._model.largest_vocabulary:
            self._end(self._error_for_unknown_id(max(chunk.ids)))
            return
        else:
            step = stream.feed(
                chunk.ids,
                logprobs=chunk.logprobs,
                final=chunk.final,
                whole=chunk.whole,
                reason=chunk.reason,
                top_logprobs=chunk.top_logprobs,
            )
        self.generated_tokens = self._tokens_before + stream.generated_tokens
        self._telemetry.on_tokens(step.tokens, self.generated_tokens)
        if step.ending is not None:
            self._last_tokens = step.tokens
            self._end(step.ending)
            return
        if step.next is Next.GO_ON:
            self.state, self._watchdog.last_activity = State.STREAMING, monotonic()
        elif self.state is not State.AWAITING_END:
            self._watchdog.cancel()
            self.state = State.AWAITING_END
            self._watchdog = Watchdog(WAIT_FOR_END_S, self.on_timeout)
        self._on_tokens(step.tokens)

    def on_failure(self, error: GatewayError) -> None:
        if isinstance(error, PromptTooLong):
            error.tokens = len(self.request.prompt_ids)
        self._handle(self._fail_over, error)

    def on_timeout(self) -> None:
        if self.state is State.AWAITING_END:
            self._handle(self.on_chunk, IdChunk((), final=True))
        else:
            self._handle(self._time_out)

    def on_replica_frozen(self) -> None:
        self._handle(self._leave_frozen_replica)

    def _handle(self, handler: Callable[..., object], *arguments: object) -> None:
        """Handle a failure or timeout. A bug here ends the request, or its client would hang."""
        try:
            handler(*arguments)
        except Exception:
            log.exception("Unexpected error in a generation")
            self._end(InternalError())

    def _fail_over(self, error: GatewayError) -> None:
        if self.state is State.AWAITING_END:
            self._end(error)
        elif final := self._failover.retry(self, error, has_output=self.state is State.STREAMING):
            self._end(final)
        else:
            self._restart_timeout()

    def _time_out(self) -> None:
        failover, self._timeouts = self._failover, self._timeouts + 1
        seconds = self._watchdog.seconds * self._timeouts
        error = BackendTimeout(f"Triton sent nothing for {seconds:g} seconds. Try again.")
        failover.report_timeout(error)
        # A backend that does not stream is silent until the end, so it gets the timeout once for
        # each token that it may generate.
        may_be_generating = self._timeouts < failover.tokens_per_response and failover.is_replica_up
        if not (may_be_generating or self._leave_frozen_replica()):
            self._end(error)

    def _leave_frozen_replica(self) -> bool:
        if has_left := self.state is State.SENT and self._failover.leave_frozen_replica(self):
            self._restart_timeout()
        return has_left

    def _restart_timeout(self) -> None:
        self._timeouts, self._watchdog.last_activity = 0, monotonic()

    def _error_for_unknown_id(self, token_id: int) -> GatewayError:
        if token_id >= IMPOSSIBLE_ID:
            return BackendError(f"Triton generated the id {token_id}, which no model has.")
        assert self._failover.replica
        proof = f"the model generated the id {token_id}, which it lacks"
        self._failover.replica.refuse_model(wrong_tokenizer(proof))
        return self._model.fleet.unavailable()

    def _end(self, ending: Ending | None, update: Update | None = None) -> None:
        self.state, self.replica = State.ENDED, self._failover.replica
        self._watchdog.cancel()
        self._failover.stop()
        if isinstance(ending, StopOverrun):
            log.warning("Triton kept generating after a stop word that it had been sent.")
            self._model.metrics.stop_overruns.inc()
            if self._model.settings.on_overrun == "truncate":
                ending = ending.finish
        if not self._result.done():  # Cancelling the generation's task also cancels `_result`.
            update = update or Update()
            update.ending = ending
            self._result.set_result(update)


def _stream_for(model: Model, request: GenerateRequest) -> Stream:
    rules = request.rules
    if (separators := separators_in(request.prompt_text or "")) and model.text_backend:
        rules = replace(rules, separators=separators)
    return Stream(model.tokenizer, request.prompt_ids, rules)
