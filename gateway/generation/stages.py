"""A chat reply that may take several backend requests ("legs"), one after another.

A backend applies a grammar from a request's first token to its last. So unconstrained output, such
as the reasoning, is a request of its own, and the next request continues from it on the same
replica. The client sees one generation, with one limit, one usage and one ending. docs/agents.md
lists the stages.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from gateway.chat.prepared import PreparedChat
from gateway.chat.prompt.continuation import Continuation
from gateway.chat.reply.parser import ReplyParser
from gateway.chat.reply.parts import MalformedCall, Text
from gateway.chat.reply.syntax.literals import JSON
from gateway.chat.tool_use import ToolUse
from gateway.errors import GatewayError, PromptTooLong
from gateway.generation.call_checks import CallChecks, OutOfTokens, checks_calls
from gateway.generation.grammar_checks import safe_grammar
from gateway.generation.leg import Leg
from gateway.generation.update import OnUpdate, Update
from gateway.grammar.checker import GrammarChecker
from gateway.model.model import Model
from gateway.request import GenerateRequest, Grammar
from gateway.stream import Finish, Token
from gateway.stream.events import NO_ID

# With both response_format and tools, the most characters of text that may precede a tool call.
# Longer text means that the model is answering instead.
LONGEST_PREAMBLE = 1000
JSON_STARTS = ("{", "[", "```")
# How often a model is stopped for reasoning past its budget, before the reply ends for that.
MAX_THOUGHTS = 8
NO_STOPS: dict[str, Any] = {"stop": (), "stop_token_sequences": ()}


class Stages:
    """Decides which backend requests a chat reply needs, and what output the client gets."""

    def __init__(
        self,
        model: Model,
        request: GenerateRequest,
        chat: PreparedChat,
        checker: GrammarChecker,
        run_leg: Callable[[Leg, ReplyParser, OnUpdate], Awaitable[Update]],
        send: OnUpdate,
    ) -> None:
        self._model, self._request, self._chat = model, request, chat
        self._checker, self._run_leg = checker, run_leg
        self._calls = CallChecks(model, chat, checker, send)
        self._send = self._calls.add if checks_calls(chat, model) else send
        self._so_far = Continuation.of(request, model.tokenizer, chat.protected_tokens)
        self._leg: Leg | None = None
        # The reply's token counts so far, leaving out backend requests whose output was discarded.
        self._tokens_used = self._reasoning_tokens = 0
        self._prompt_tokens = len(request.prompt_ids)

    async def run(self, first_leg: Leg | None) -> Update:
        """Generate the whole reply, and return its last update. Raises if a request fails.

        `first_leg` is ready to run, for a reply that is one request unless a call needs repair.
        """
        try:
            finish = await self._think() if self._chat.thinks_first else None
            if not finish and self._chat.may_call_instead:
                finish = await self._try_tool_calls()
            finish = finish or await self._answer(first_leg)
        except OutOfTokens:
            finish = Finish("length", "", 0, None, 0)
        except GatewayError:
            await self._calls.finish(None)
            raise
        finally:
            self._calls.cancel()
        whole = replace(
            finish,
            generated_tokens=self._tokens_used,
            reasoning_tokens=self._reasoning_tokens,
            prompt_tokens=self._prompt_tokens,
        )
        return Update(Token(NO_ID, ""), (), self._tokens_used, whole)

    async def _think(self) -> Finish | None:
        """Generate only the reasoning. Returns a `Finish` if the whole reply ended there."""
        chat, budget = self._chat, self._chat.thinking_budget
        if budget == 0:
            self._so_far = self._so_far.after_reasoning("", [], is_cut=True)
            return None
        tokens: list[Token] = []
        held: list[Update] = []
        has_reasoning = False

        def send_once_reasoning(update: Update) -> None:
            nonlocal has_reasoning
            assert update.token
            tokens.append(update.token)
            held.append(update)
            has_reasoning |= bool(update.token.reasoning)
            if has_reasoning:
                self._send_held(held)

        request = self._next_request(self._so_far, budget, reasoning_only=True, **NO_STOPS)
        finish = await self._generate(request, chat.free_tool_use, send_once_reasoning)
        assert finish
        is_cut = finish.ended_in_reasoning or finish.reason == "length"
        if not (is_cut or finish.reasoning_tokens):
            # The model skipped reasoning. Discard its output: the next request restarts the answer.
            return None
        self._send_held(held)
        self._tokens_used = finish.generated_tokens if is_cut else finish.reasoning_tokens
        self._reasoning_tokens = self._tokens_used
        if finish.reason == "eos_token" and (self._parser.has_tool_calls or not chat.grammar):
            await self._repair_calls()
            return finish
        thought, ids = "".join(token.reasoning for token in tokens), [t.id for t in tokens]
        self._so_far = self._so_far.after_reasoning(thought, ids, is_cut=is_cut)
        return None

    async def _try_tool_calls(self) -> Finish | None:
        """Generate with no grammar, to allow tool calls. Returns None if the model answers instead.

        Such an answer is discarded. Text beside the calls is dropped too, since clients parse any
        content by response_format.
        """
        held: list[Update] = []
        preamble, is_answering = "", False

        def send_once_calling(update: Update) -> None:
            nonlocal preamble, is_answering
            if is_answering:
                return
            held.append(replace(update, parts=[p for p in update.parts if type(p) is not Text]))
            if self._parser.has_tool_calls:
                self._send_held(held)
                return
            preamble += "".join(part.text for part in update.parts if type(part) is Text)
            if len(preamble) > LONGEST_PREAMBLE or preamble.lstrip().startswith(JSON_STARTS):
                assert self._leg
                is_answering = True
                self._leg.close()

        request = self._next_request(self._so_far)
        finish = await self._generate(request, self._chat.tool_use, send_once_calling)
        if is_answering or not finish:
            return None
        is_call_cut_off = finish.reason == "length" and self._parser.ended_in_call
        has_calls = self._parser.has_tool_calls or is_call_cut_off
        malformed = [p for update in held for p in update.parts if isinstance(p, MalformedCall)]
        if not (has_calls or malformed):
            return None
        self._count(finish)
        if malformed:
            self._calls.add(Update(Token(NO_ID, ""), malformed, self._tokens_used))
        await self._repair_calls()
        return finish if has_calls or self._calls.has_sent_call else None

    async def _answer(self, leg: Leg | None) -> Finish:
        grammar = self._request.grammar
        tool_use = None if self._chat.may_call_instead else self._chat.tool_use
        finish: Finish | None
        if self._chat.thinking_budget is not None and self._so_far.thinking and not grammar:
            finish = await self._answer_within_budget(self._chat.thinking_budget)
        elif leg:
            finish = await self._generate(self._request, tool_use, self._send, leg)
        else:
            request = self._next_request(self._so_far.at_answer() if grammar else self._so_far)
            finish = await self._generate(replace(request, grammar=grammar), tool_use, self._send)
        assert finish
        self._count(finish)
        await self._repair_calls()
        return finish

    async def _answer_within_budget(self, budget: int) -> Finish:
        """Generate the answer. If the model reasons again past its budget, close that and go on."""
        tokens: list[Token] = []
        counted = reasoned = 0
        is_cut = False

        def send_within_budget(update: Update) -> None:
            nonlocal counted, reasoned, is_cut
            assert update.token
            assert self._leg
            if (
                update.token.reasoning
                and self._reasoning_tokens + reasoned >= budget
                and not is_cut
            ):
                is_cut = True
                self._leg.close()
            if not is_cut:
                reasoned += update.generated_tokens - counted if update.token.is_reasoning else 0
                counted = update.generated_tokens
                tokens.append(update.token)
                self._send(update)

        for _ in range(MAX_THOUGHTS):
            tokens, counted, reasoned, is_cut = [], self._tokens_used, 0, False
            request = self._next_request(self._so_far)
            finish = await self._generate(request, self._chat.tool_use, send_within_budget)
            if finish and not is_cut:
                return finish
            self._tokens_used, self._reasoning_tokens = counted, self._reasoning_tokens + reasoned
            await self._repair_calls()
            thought = "".join(token.reasoning for token in tokens)
            self._so_far = self._so_far.after_answer(tokens).after_reasoning(
                thought, [], is_cut=True
            )
        raise OutOfTokens

    async def _repair_calls(self) -> None:
        await self._calls.finish(partial(self._guided_arguments, self._parser))

    async def _guided_arguments(
        self, parser: ReplyParser, call_id: str, grammar: Grammar, max_tokens: int | None
    ) -> str:
        """Generate the arguments of a call that `parser` has read again, under a grammar."""
        prompt = self._so_far.before_arguments(call_id, parser)
        # With a guide, a ban on EOS or on words could forbid every token.
        changes = {"min_new_tokens": 0, "ignore_eos": False} | NO_STOPS
        request = self._next_request(prompt, max_tokens, **changes)
        safe = await safe_grammar(grammar, self._model, self._checker)
        request = replace(request, grammar=safe, bad_words=(), allowed_token_ids=())
        finish = await self._generate(request, None, lambda _: None)
        assert finish
        self._count(finish)
        if finish.reason == "length":
            raise OutOfTokens
        return JSON.to_json(finish.text)

    def _next_request(
        self, prompt: Continuation, max_tokens: int | None = None, **changes: Any
    ) -> GenerateRequest:
        """A backend request with no grammar that continues `prompt`, within the tokens left."""
        rules, used = self._request.rules, self._tokens_used
        left = min(rules.max_new_tokens - used, self._model.limits.room_after(len(prompt.ids)))
        if left < 1:
            raise OutOfTokens
        left = min(left, max_tokens or left)
        min_tokens = min(max(rules.min_new_tokens - used, 0), left)
        changes = {"min_new_tokens": min_tokens, "thinking": prompt.thinking} | changes
        return replace(
            self._request,
            prompt_ids=prompt.ids,
            prompt_text=prompt.text,
            rules=replace(rules, max_new_tokens=left, **changes),
            grammar=None,
        )

    async def _generate(
        self,
        request: GenerateRequest,
        tool_use: ToolUse | None,
        on_update: OnUpdate,
        leg: Leg | None = None,
    ) -> Finish | None:
        """Run one backend request, sending output to `on_update`. None if it was closed early."""
        replica = self._leg.replica if self._leg else None
        self._leg = leg or await asyncio.to_thread(
            Leg, self._model, request, replica, self._tokens_used
        )
        self._parser = self._model.reply_parser(self._chat, tool_use, streamed=request.streamed)
        ending = (await self._run_leg(self._leg, self._parser, on_update)).ending
        is_continued = len(request.prompt_ids) > len(self._request.prompt_ids)
        if isinstance(ending, PromptTooLong) and is_continued:
            raise OutOfTokens
        if isinstance(ending, GatewayError):
            raise ending
        if ending and not is_continued:
            # Use the finish's prompt token count, since a text backend may report its own.
            self._prompt_tokens = ending.prompt_tokens
        return ending

    def _send_held(self, held: list[Update]) -> None:
        for update in held:
            self._send(update)
        held.clear()

    def _count(self, finish: Finish) -> None:
        self._tokens_used += finish.generated_tokens
        self._reasoning_tokens += finish.reasoning_tokens
