"""One request's run on the backend: it joins a `Stream` to a replica, and has one ending."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from gateway.errors import (
    BackendError,
    BackendTimeout,
    BackendUnavailable,
    GatewayError,
    GuideViolation,
    InternalError,
    InvalidRequest,
    PromptTooLong,
)
from gateway.generation.failover import Failover
from gateway.generation.watchdog import Watchdog
from gateway.model.model import Model
from gateway.observability.telemetry import RequestTelemetry
from gateway.request import Grammar, GrammarEngine, Request, TokenScore
from gateway.stream import Finish, Next, StopOverrun, Stream, Token
from gateway.tokenizer.escaping import separators_in
from gateway.triton.dialects.base import Chunk, IdChunk
from gateway.triton.replica import Replica
from gateway.triton.tokenizer_check import wrong_tokenizer

log = logging.getLogger(__name__)

# After a stop word, how long the backend has to show whether it ended or kept generating.
WAIT_FOR_END_S = 2.0
# No vocabulary is this large. Such an id is the engine's fault, and says nothing of the tokenizer.
IMPOSSIBLE_ID = 2**20

Ending = Finish | GatewayError
Deliver = Callable[[list[Token], Ending | None], None]


class Leg:
    """Runs one `Request`, with its timeouts, failover and the check of its structured output.

    Most generations are one leg, and a staged chat reply is several. The constructor may refuse the
    request, and does no I/O. Every other method must be called on the event loop.
    """

    def __init__(
        self,
        model: Model,
        request: Request,
        *,
        replica: Replica | None = None,
        tokens_before: int = 0,
    ) -> None:
        """`replica` ran the generation's earlier legs, and they generated `tokens_before`."""
        self.request, self._model, self._tokens_before = request, model, tokens_before
        rules = request.rules
        if (separators := separators_in(request.prompt_text or "")) and model.text_backend:
            rules = replace(rules, separators=separators)
        self._stream = Stream(model.tokenizer, request.prompt_ids, rules)
        self._failover = Failover(model, request, self._stream, replica)
        self._is_running = False
        self._has_started = self._is_waiting_for_end = False
        # None after the end, because its reference cycle would keep the prompt in memory.
        self._deliver: Deliver | None = None
        self._timeouts = 0  # How many times --token-timeout has passed on the current replica.
        self._grammar_to_check: Grammar | None = None
        self._output_check: asyncio.Task[None] | None = None
        # The final tokens, which are held while the output is checked against its grammar.
        self._last_tokens: list[Token] = []
        self.prompt_scores: Sequence[TokenScore] = ()
        self.embedding: NDArray[Any] | None = None

    async def prepare(self) -> None:
        """Refuse a request that could harm the backend. This must be called before `start`."""
        if grammar := self.request.grammar:
            dialects = [d for d in self._model.fleet.dialects if "grammar" in d.abilities]
            engine = max((d.grammar_engine for d in dialects), default=max(GrammarEngine))
            text, error = await self._model.grammar_checker.prepare(grammar, engine)
            if error:
                raise InvalidRequest(f"{grammar.field_name} cannot be enforced: {error}.")
            safe = replace(grammar, text=text, safe_for=engine)
            self._failover.use_grammar(safe)
            # A rewritten regex or GBNF grammar is equivalent, but a schema may have lost keywords.
            self._grammar_to_check = grammar if grammar.kind == "json_schema" else safe

    @property
    def generated_tokens(self) -> int:
        """The token count of the whole generation so far."""
        return self._tokens_before + self._stream.generated_tokens

    @property
    def replica(self) -> Replica | None:
        return self._failover.replica

    @property
    def sending(self) -> asyncio.Future[None] | None:
        """Completes when gRPC has taken the request. None if the request is not on its way."""
        return self._failover.sending

    def start(self, telemetry: RequestTelemetry, deliver: Deliver) -> None:
        """Send the request. `deliver` gets tokens as they come, and one ending with the last."""
        self._telemetry, self._deliver, self._is_running = telemetry, deliver, True
        self._watchdog = Watchdog(self._model.settings.token_timeout, self._on_timeout)
        with self._ending_on_exception():
            if self._failover.send(self, self._telemetry):
                self._restart_timeout()
            else:
                self.fail(BackendUnavailable("No Triton replica is ready. Try again."))

    def cancel(self) -> None:
        """Stop without delivering an ending."""
        if self._is_running:
            self._stop_work()
            self._deliver = None

    def fail(self, error: GatewayError) -> None:
        """End with an error, after delivering any text that was held back."""
        with self._ending_on_exception():
            self._end(self._last_tokens + self._stream.abort(), error)

    def on_chunk(self, chunk: Chunk) -> None:
        stream = self._stream
        stream.prompt_tokens = chunk.prompt_tokens or stream.prompt_tokens
        if isinstance(chunk, IdChunk):
            if chunk.cached_tokens is not None and not self._has_started:
                self._telemetry.on_cached_tokens(chunk.cached_tokens)
            if chunk.ids and max(chunk.ids) >= self._model.largest_vocabulary:
                self._fail_on_unknown_id(max(chunk.ids))
                return
            self.prompt_scores = chunk.prompt_scores
            step = stream.feed(
                chunk.ids,
                logprobs=chunk.logprobs,
                final=chunk.final,
                whole=chunk.whole,
                reason=chunk.reason,
                top_logprobs=chunk.top_logprobs,
            )
        else:
            self.embedding = chunk.embedding
            step = stream.feed_text(
                chunk.text, tokens=chunk.tokens, final=chunk.final, reason=chunk.reason
            )
        self._has_started = True
        self._telemetry.on_tokens(step.tokens, self._tokens_before + stream.generated_tokens)
        if step.ending is not None:
            self._end(step.tokens, step.ending)
            return
        if step.next is Next.GO_ON:
            self._watchdog.reset()
        elif not self._is_waiting_for_end:
            self._is_waiting_for_end = True
            self._watchdog.cancel()
            self._watchdog = Watchdog(WAIT_FOR_END_S, self._assume_backend_ended)
        if step.tokens and self._deliver:
            self._deliver(step.tokens, None)

    def on_failure(self, error: GatewayError) -> None:
        if isinstance(error, PromptTooLong):
            error.tokens = len(self.request.prompt_ids)
        with self._ending_on_exception():
            if not self._is_waiting_for_end and self._failover.retry(
                error, self, self._telemetry, started=self._has_started
            ):
                self._restart_timeout()
            elif self._failover.has_resumed and isinstance(error, InvalidRequest):
                # The backend refused the prompt plus the output so far, which is not the caller's
                # mistake.
                self.fail(
                    BackendUnavailable(
                        "The connection to Triton was lost, and no other replica could continue "
                        "the generation. Try again."
                    )
                )
            else:
                self.fail(error)

    def on_replica_frozen(self) -> None:
        with self._ending_on_exception():
            self._leave_frozen_replica()

    def _fail_on_unknown_id(self, token_id: int) -> None:
        if token_id >= IMPOSSIBLE_ID:
            self.fail(BackendError(f"Triton generated the id {token_id}, which no model has."))
            return
        reason = wrong_tokenizer(f"the model generated the id {token_id}, which it lacks")
        if self.replica:
            self.replica.refuse_model(reason)
        self.fail(self._model.fleet.unavailable())

    def _leave_frozen_replica(self) -> bool:
        if self._has_started or not self._failover.leave_frozen_replica(self, self._telemetry):
            return False
        self._restart_timeout()
        return True

    def _restart_timeout(self) -> None:
        self._timeouts = 0
        self._watchdog.reset()

    def _on_timeout(self) -> None:
        with self._ending_on_exception():
            failover, self._timeouts = self._failover, self._timeouts + 1
            seconds = self._watchdog.seconds * self._timeouts
            error = BackendTimeout(f"Triton sent nothing for {seconds:g} seconds. Try again.")
            failover.report_timeout(error)
            # A backend that sends its whole reply at once has the timeout for each of its tokens.
            if self._timeouts < failover.tokens_per_response and failover.is_replica_up:
                return
            if not self._leave_frozen_replica():
                self.fail(error)

    def _assume_backend_ended(self) -> None:
        with self._ending_on_exception():
            self.on_chunk(IdChunk((), final=True))

    @contextmanager
    def _ending_on_exception(self) -> Iterator[None]:
        """Turn a bug into an error ending. In a callback it would leave the client waiting."""
        try:
            yield
        except Exception:
            log.exception("Unexpected error in a generation")
            self._stop_work()
            self._deliver_ending([], InternalError())

    def _stop_work(self) -> None:
        self._watchdog.cancel()
        self._failover.stop()
        if self._output_check:
            self._output_check.cancel()

    def _end(self, tokens: list[Token], ending: Ending) -> None:
        self._stop_work()
        if isinstance(ending, StopOverrun):
            log.warning("Triton kept generating after a stop word that it had been sent.")
            self._model.metrics.stop_overruns.inc()
            if self._model.settings.on_overrun == "truncate":
                ending = ending.finish
        grammar = self._grammar_to_check
        if grammar and isinstance(ending, Finish) and ending.reason == "eos_token":
            self._last_tokens = tokens
            self._output_check = asyncio.create_task(self._check_output(grammar, ending))
        else:
            self._deliver_ending(tokens, ending)

    async def _check_output(self, grammar: Grammar, finish: Finish) -> None:
        with self._ending_on_exception():
            ending: Ending = finish
            if error := await self._model.grammar_checker.output_error(grammar, finish.text):
                self._model.metrics.guide_violations.inc()
                ending = GuideViolation(f"The output does not fit {grammar.field_name}: {error}.")
            self._deliver_ending(self._last_tokens, ending)

    def _deliver_ending(self, tokens: list[Token], ending: Ending) -> None:
        deliver, self._deliver = self._deliver, None
        if deliver:
            deliver(tokens, ending)
