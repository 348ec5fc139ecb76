"""One generation: its stream, its RPC and its clocks."""

import asyncio
import logging
import secrets
from collections.abc import Callable

from gateway import logs
from gateway.errors import BackendTimeout, GatewayError, GuideViolation, InvalidRequest
from gateway.generation.model import Model
from gateway.generation.watchdog import Watchdog
from gateway.request import Grammar, Ids, Request
from gateway.stream import Finish, Next, StopOverrun, Stream, Token
from gateway.triton.dialects.base import Chunk, Job

log = logging.getLogger(__name__)

WAIT_FOR_END_S = 2.0

Ending = Finish | GatewayError
Deliver = Callable[[list[Token], Ending | None], None]


class Generation:
    """Making one tokenizes and may refuse, but sends nothing, so it can be done on a thread."""

    def __init__(self, model: Model, request: Request) -> None:
        self.request, self._model = request, model
        self._stream = stream = Stream(model.tokenizer, request.prompt_ids, request.rules)
        # A `stop` request goes by this id, so no caller may choose it. v0.9 needs a letter first.
        job_id = f"g{secrets.token_hex(8)}-{logs.request_id.get()}"
        job = Job(job_id, request, stream.end_id, stream.stop_words, self._bad_words())
        self._exchange = model.replica.ready_dialect().exchange(job)
        self._waiting_for_end = False
        self._checking: asyncio.Task[None] | None = None

    async def check_grammar(self) -> None:
        """Before `start`, because on TensorRT-LLM a bad grammar fails every running request."""
        if grammar := self.request.grammar:
            verdict = asyncio.wrap_future(self._model.sandbox.grammar_fault(grammar))
            if fault := await asyncio.shield(verdict):
                raise InvalidRequest(f"The grammar cannot be used: {fault}.")

    def start(self, deliver: Deliver) -> None:
        """`deliver` gets the tokens as they come, and with the last of them one ending."""
        self._deliver = deliver
        self._rpc = self._model.replica.start(self._exchange, self)
        self._watchdog = Watchdog(self._model.settings.token_timeout, self._on_silence)

    def cancel(self) -> None:
        self._watchdog.cancel()
        self._rpc.stop()
        if self._checking:
            self._checking.cancel()

    def on_chunk(self, chunk: Chunk) -> None:
        step = self._stream.feed(
            chunk.ids, logprobs=chunk.logprobs, final=chunk.final, whole=chunk.whole
        )
        if step.ending is not None:
            self._end(step.tokens, step.ending)
            return
        if step.next is Next.GO_ON:
            self._watchdog.reset()
        elif not self._waiting_for_end:
            self._waiting_for_end = True
            self._watchdog.cancel()
            self._watchdog = Watchdog(WAIT_FOR_END_S, lambda: self.on_chunk(Chunk((), final=True)))
        if step.tokens:
            self._deliver(step.tokens, None)

    def on_failure(self, error: GatewayError) -> None:
        self._end(self._stream.abort(), error)

    def _on_silence(self) -> None:
        seconds = self._model.settings.token_timeout
        self.on_failure(BackendTimeout(f"Triton sent nothing for {seconds:g} seconds. Try again."))

    def _end(self, tokens: list[Token], ending: Ending) -> None:
        self.cancel()
        if isinstance(ending, BackendTimeout):
            log.warning("%s", ending)
        elif isinstance(ending, StopOverrun):
            log.warning("Triton generated past a stop that it was told.")
            if self._model.settings.on_overrun == "truncate":
                ending = ending.finish
        grammar = self.request.grammar
        if grammar and isinstance(ending, Finish) and ending.reason == "eos_token":
            self._checking = asyncio.create_task(self._end_if_it_fits(grammar, tokens, ending))
        else:
            self._deliver(tokens, ending)

    async def _end_if_it_fits(self, grammar: Grammar, tokens: list[Token], finish: Finish) -> None:
        ending: Ending = finish
        if fault := await asyncio.wrap_future(self._model.sandbox.text_fault(grammar, finish.text)):
            log.warning("Triton's output does not fit its grammar.")
            ending = GuideViolation(f"The output does not fit the grammar: {fault}.")
        self._deliver(tokens, ending)

    def _bad_words(self) -> list[Ids]:
        bare = [word.removeprefix(" ") for word in self.request.bad_words if word]
        spellings = (self._model.tokenizer.encode(s) for word in bare for s in (word, f" {word}"))
        return list(dict.fromkeys(tuple(ids) for ids in spellings if ids))
