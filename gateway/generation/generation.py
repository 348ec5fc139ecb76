"""One generation: its stream, its clocks and its one ending."""

import asyncio
import logging
from collections.abc import Callable

from gateway.errors import (
    BackendTimeout,
    BackendUnavailable,
    GatewayError,
    GuideViolation,
    InvalidRequest,
)
from gateway.generation.failover import Failover
from gateway.generation.watchdog import Watchdog
from gateway.model.model import Model
from gateway.observability.telemetry import RequestTelemetry
from gateway.request import Grammar, Request
from gateway.stream import Finish, Next, StopOverrun, Stream, Token
from gateway.triton.dialects.base import Chunk, IdChunk

log = logging.getLogger(__name__)

WAIT_FOR_END_S = 2.0

Ending = Finish | GatewayError
Deliver = Callable[[list[Token], Ending | None], None]


class Generation:
    """Making one tokenizes and may refuse, but sends nothing, so it can be done on a thread."""

    def __init__(self, model: Model, request: Request) -> None:
        self.request, self._model = request, model
        self._stream = Stream(model.tokenizer, request.prompt_ids, request.rules)
        self._dispatch = Failover(model, request, self._stream)
        self._begun = self._waiting_for_end = False
        self._checking: asyncio.Task[None] | None = None

    async def check_grammar(self) -> None:
        """Before `start`, because on TensorRT-LLM a bad grammar fails every running request."""
        if grammar := self.request.grammar:
            verdict = asyncio.wrap_future(self._model.grammar_checker.grammar_error(grammar))
            if fault := await asyncio.shield(verdict):
                raise InvalidRequest(f"The grammar cannot be used: {fault}.")

    def start(self, deliver: Deliver) -> None:
        """`deliver` gets the tokens as they come, and with the last of them one ending."""
        model, self._deliver = self._model, deliver
        self._record = RequestTelemetry(model.names[0], model.metrics, len(self.request.prompt_ids))
        self._watchdog = Watchdog(model.settings.token_timeout, self._on_silence)
        if not self._dispatch.send(self, self._record):
            self.fail(BackendUnavailable("No Triton replica is ready. Try again."))

    def cancel(self) -> None:
        """Nobody will read it, so it gets no ending."""
        self._halt()
        self._record.end(None)

    def fail(self, error: GatewayError) -> None:
        self._end(self._stream.abort(), error)

    def on_chunk(self, chunk: Chunk) -> None:
        stream = self._stream
        if isinstance(chunk, IdChunk):
            step = stream.feed(
                chunk.ids, logprobs=chunk.logprobs, final=chunk.final, whole=chunk.whole
            )
        else:
            stream.prompt_tokens = chunk.prompt_tokens or stream.prompt_tokens
            step = stream.feed_text(
                chunk.text, tokens=chunk.tokens, final=chunk.final, reason=chunk.reason
            )
        self._begun = True
        self._record.on_tokens(step.tokens, stream.generated_tokens)
        if step.ending is not None:
            self._end(step.tokens, step.ending)
            return
        if step.next is Next.GO_ON:
            self._watchdog.reset()
        elif not self._waiting_for_end:
            self._waiting_for_end = True
            self._watchdog.cancel()
            self._watchdog = Watchdog(
                WAIT_FOR_END_S, lambda: self.on_chunk(IdChunk((), final=True))
            )
        if step.tokens:
            self._deliver(step.tokens, None)

    def on_failure(self, error: GatewayError) -> None:
        dispatch = self._dispatch
        if not self._waiting_for_end and dispatch.move(
            error, self, self._record, begun=self._begun
        ):
            self._watchdog.reset()
        elif dispatch.resumed and isinstance(error, InvalidRequest):  # Not the caller's prompt.
            self.fail(BackendUnavailable("Triton went away, and no other could go on. Try again."))
        else:
            self.fail(error)

    def _on_silence(self) -> None:
        seconds = self._model.settings.token_timeout
        self.fail(BackendTimeout(f"Triton sent nothing for {seconds:g} seconds. Try again."))

    def _halt(self) -> None:
        self._watchdog.cancel()
        self._dispatch.stop()
        if self._checking:
            self._checking.cancel()

    def _end(self, tokens: list[Token], ending: Ending) -> None:
        self._halt()
        if isinstance(ending, StopOverrun):
            log.warning("Triton generated past a stop that it was told.")
            self._model.metrics.stop_overruns.inc()
            if self._model.settings.on_overrun == "truncate":
                ending = ending.finish
        grammar = self.request.grammar
        if grammar and isinstance(ending, Finish) and ending.reason == "eos_token":
            self._checking = asyncio.create_task(self._end_if_it_fits(grammar, tokens, ending))
        else:
            self._conclude(tokens, ending)

    async def _end_if_it_fits(self, grammar: Grammar, tokens: list[Token], finish: Finish) -> None:
        ending: Ending = finish
        if fault := await asyncio.wrap_future(
            self._model.grammar_checker.output_error(grammar, finish.text)
        ):
            self._model.metrics.guide_violations.inc()
            ending = GuideViolation(f"The output does not fit the grammar: {fault}.")
        self._conclude(tokens, ending)

    def _conclude(self, tokens: list[Token], ending: Ending) -> None:
        self._record.end(ending)
        self._deliver(tokens, ending)
