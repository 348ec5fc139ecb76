"""One prompt's run to exactly one ending, which metrics, logs and admission count as one.

A generation is one coroutine, `Generation.run`, which awaits its legs one after another. A leg is
one request to the backend:

1. If the prompt's scores were asked for, a leg gets them.
2. Then one leg makes the whole reply, or the embedding. A chat reply that needs several, such as
   free reasoning before a guided answer, or that may need a call repaired, is left to `Stages`.

While a leg runs, the coroutine sleeps. The leg pushes its tokens by plain function calls, and
each is passed on as an `Update`, with a chat's parts. So no token wakes a task.

When the last leg has ended, `run` returns the last update. An error is an ending like any other,
and comes after the text that was held back. To drop a generation, cancel its task.
"""

import asyncio
import logging
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from gateway.chat.prepared import PreparedChat
from gateway.chat.reply.parser import ReplyParser
from gateway.errors import GatewayError, InternalError
from gateway.generation.call_checks import checks_calls
from gateway.generation.grammar_checks import safe_grammar, violation_in
from gateway.generation.leg import Leg
from gateway.generation.stages import Stages
from gateway.generation.update import Ending, OnUpdate, Update
from gateway.grammar.checker import GrammarChecker
from gateway.keys.meter import Meter
from gateway.model.model import Model
from gateway.observability.telemetry import GenerationTelemetry
from gateway.request import GenerateRequest, Request, ScoreRequest
from gateway.scheduler import Claim
from gateway.stream import Finish, Token
from gateway.stream.events import NO_ID

log = logging.getLogger(__name__)

LARGEST_LOGITS_AT_ONCE = 4  # How many requests of the full --max-logits-mib a worker runs at once.


class Generation:
    """Runs one request: `prepare` it, and then `run` it.

    The constructor refuses a request that the model cannot serve. It does no I/O, so it can run on
    a thread. Every other method must be called on the event loop.
    """

    def __init__(
        self,
        model: Model,
        request: Request,
        *,
        chat: PreparedChat | None = None,
        scoring: ScoreRequest | None = None,
    ) -> None:
        """`chat` has the reply's parser settings. `scoring` runs first, for prompt log probs."""
        for each in filter(None, (scoring, request)):
            model.fleet.check(each)
        self.model, self.request = model, request
        # Drop the chat's prompt and messages, which a long stream would otherwise keep in memory.
        self._chat = chat and replace(chat, prompt="", messages=())
        self._scoring_leg = scoring and Leg(model, scoring)
        # A reply that is planned as one backend request gets its `Leg` here, where a thread can do
        # the slow work of tokenizing its stops.
        self._only_leg = None if chat and chat.is_staged else Leg(model, request)
        self._leg: Leg | None = None  # The current or most recent backend request.
        self._cached_tokens: int | None = None
        self._task: asyncio.Task[Any] | None = None
        self._failure: GatewayError | None = None

    @property
    def sending(self) -> asyncio.Future[None] | None:
        """While a backend request is being sent, a future that resolves once gRPC has taken it."""
        return self._leg.sending if self._leg else None

    async def prepare(self, checker: GrammarChecker) -> None:
        """Rewrite the request's grammar to be safe to send, or raise. May run before admission."""
        self._checker, request = checker, self.request
        if isinstance(request, GenerateRequest) and request.grammar:
            grammar = await safe_grammar(request.grammar, self.model, checker)
            self.request = replace(request, grammar=grammar)
            if self._only_leg:
                self._only_leg.request = self.request

    async def run(self, on_update: OnUpdate, meter: Meter | None = None) -> Update:
        """Run the generation, and return its last update. Earlier updates go to `on_update`."""
        if self._failure:
            return Update(ending=self._failure)
        model, is_chat = self.model, self._chat is not None
        self._telemetry = GenerationTelemetry(
            model.names[0], model.metrics, self.request, is_chat=is_chat
        )
        self._task, self._meter, last = asyncio.current_task(), meter, Update()
        try:
            last = await self._plan(meter.charging(on_update) if meter else on_update)
        except asyncio.CancelledError:
            if not self._failure:
                raise
            last.ending = self._failure
        except GatewayError as error:
            # Store the error without its traceback, which would form a reference cycle.
            last.ending = error.with_traceback(None)
        except Exception:
            log.exception("Unexpected error in a generation")
            last.ending = InternalError()
        finally:
            if isinstance(last.ending, Finish) and self._cached_tokens is not None:
                last.ending = replace(last.ending, cached_tokens=self._cached_tokens)
            self._task = self._leg = self._only_leg = self._scoring_leg = None
            self._telemetry.end(last.ending)
            if meter:
                meter.close(last.ending)
        return last

    def fail(self, error: GatewayError) -> None:
        """Make `run` end soon with this error, after any text that was held back."""
        if not self._failure:
            self._failure = error
            if self._task:
                self._task.cancel()

    async def _plan(self, on_update: OnUpdate) -> Update:
        """Run the generation's backend requests in order, and return the last update."""
        if self._scoring_leg:
            scored = await self._run_leg(self._scoring_leg, None, on_update)
            if isinstance(scored.ending, GatewayError):
                return scored
            on_update(Update(prompt_scores=scored.prompt_scores))
        chat, request, parser = self._chat, self.request, None
        if chat and isinstance(request, GenerateRequest):
            if chat.is_staged or checks_calls(chat, self.model):
                stages = Stages(self.model, request, chat, self._checker, self._run_leg, on_update)
                return await stages.run(self._only_leg)
            parser = self.model.reply_parser(chat, chat.tool_use, streamed=request.streamed)
        assert self._only_leg
        return await self._run_leg(self._only_leg, parser, on_update)

    async def _run_leg(self, leg: Leg, parser: ReplyParser | None, on_update: OnUpdate) -> Update:
        """Run one backend request, passing its tokens through `parser`. Returns its last update."""
        self._leg, meter = leg, self._meter

        def pass_on(tokens: list[Token]) -> None:
            if meter:
                meter.note(leg.generated_tokens)
            for token in tokens:
                on_update(Update(token, parser.feed(token) if parser else (), leg.generated_tokens))

        try:
            tokens_scored = self._tokens_with_logits(leg.request)
            with await self._room_for_logits(tokens_scored) if tokens_scored else nullcontext():
                last = await leg.run(pass_on, self._telemetry)
            last.ending = await self._violation(leg.request, last.ending) or last.ending
        except asyncio.CancelledError:
            if not self._failure:
                raise
            last = Update(ending=self._failure)
        finally:
            tokens = leg.close()
            # Report only the first backend request's KV cache hit, because later ones hit what the
            # first has just cached.
            if self._cached_tokens is None:
                self._cached_tokens = leg.cached_tokens
        if last.ending is None:
            return last
        last.generated_tokens = leg.generated_tokens
        if isinstance(last.ending, Finish) and tokens:
            if not parser:
                last.token = tokens.pop()
            elif last.ending.reason == "eos_token":
                # Omit the EOS token from a chat's tokens, but keep the text that it released.
                eos = tokens.pop()
                tokens.append(Token(NO_ID, eos.text, reasoning=eos.reasoning, markers=eos.markers))
        if tokens or isinstance(last.ending, Finish):
            pass_on(tokens)
        if parser and (parts := parser.flush(last.ending)):
            on_update(Update(Token(NO_ID, ""), parts, leg.generated_tokens))
        return last

    async def _violation(self, request: Request, ending: Ending | None) -> GatewayError | None:
        """The error for structured output that the model finished, and that does not fit."""
        grammar = request.grammar if isinstance(request, GenerateRequest) else None
        if grammar and isinstance(ending, Finish) and ending.reason == "eos_token":
            return await violation_in(ending.text, grammar, self.model, self._checker)
        return None

    def _tokens_with_logits(self, request: Request) -> int:
        if isinstance(request, ScoreRequest):
            return len(request.prompt_ids) if self.model.settings.max_logits_mib else 0
        if isinstance(request, GenerateRequest) and request.top_logprobs:
            return request.rules.max_new_tokens if self.model.max_scored_tokens else 0
        return 0

    async def _room_for_logits(self, tokens: int) -> Claim:
        model = self.model
        model.logits.limit = most = LARGEST_LOGITS_AT_ONCE * (model.max_scored_tokens or tokens)
        claim = Claim(model.logits_scheduler)
        await claim.take({model.logits: min(tokens, most)})
        return claim
