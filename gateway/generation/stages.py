"""A chat reply that may take several backend requests ("legs"), one after another.

A backend applies a grammar from a request's first token to its last. So unconstrained output, such
as the reasoning, is a request of its own, and the next request continues from it on the same
replica. The client sees one generation, with one limit, one usage and one ending. docs/agents.md
lists the stages.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from gateway.chat import forced_tools
from gateway.chat.prepared import PreparedChat
from gateway.chat.prompt.continuation import Continuation
from gateway.chat.reply.parser import ReplyParser
from gateway.chat.reply.parts import Text, ToolCall
from gateway.chat.reply.syntax.literals import JSON
from gateway.chat.tool_use import ToolUse
from gateway.errors import GatewayError, GuideViolation, PromptTooLong, quoted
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
NO_STOPS: dict[str, Any] = {"stop": (), "stop_token_sequences": ()}


class _OutOfTokens(Exception):
    """The token limit or the context leaves no room for the reply's next backend request."""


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
        self._checker, self._run_leg, self._send = checker, run_leg, send
        self._so_far = Continuation.of(request, model.tokenizer, chat.protected_tokens)
        self._leg: Leg | None = None
        # The reply's token counts so far, leaving out backend requests whose output was discarded.
        self._tokens_used = self._reasoning_tokens = 0
        self._prompt_tokens = len(request.prompt_ids)

    async def run(self) -> Update:
        """Generate the whole reply, and return its last update. Raises if a request fails."""
        try:
            finish = await self._think() if self._chat.thinks_first else None
            if not finish and self._chat.may_call_instead:
                finish = await self._try_tool_calls()
            finish = finish or await self._answer()
        except _OutOfTokens:
            finish = Finish("length", "", 0, None, 0)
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
            await self._send_strict_calls()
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
            held.append(replace(update, parts=[p for p in update.parts if not isinstance(p, Text)]))
            if self._parser.has_tool_calls:
                self._send_held(held)
                return
            preamble += "".join(part.text for part in update.parts if isinstance(part, Text))
            if len(preamble) > LONGEST_PREAMBLE or preamble.lstrip().startswith(JSON_STARTS):
                assert self._leg
                is_answering = True
                self._leg.close()

        request = self._next_request(self._so_far)
        finish = await self._generate(request, self._chat.tool_use, send_once_calling)
        if is_answering or not finish:
            return None
        is_call_cut_off = finish.reason == "length" and self._parser.ended_in_call
        if not (self._parser.has_tool_calls or is_call_cut_off):
            return None
        self._count(finish)
        await self._send_strict_calls()
        return finish

    async def _answer(self) -> Finish:
        grammar = self._request.grammar
        request = self._next_request(self._so_far.at_answer() if grammar else self._so_far)
        tool_use = None if self._chat.may_call_instead else self._chat.tool_use
        finish = await self._generate(replace(request, grammar=grammar), tool_use, self._send)
        assert finish
        self._count(finish)
        await self._send_strict_calls()
        return finish

    async def _send_strict_calls(self) -> None:
        """Send the held tool calls, regenerating arguments that break a strict tool's schema."""
        parser, tool_use = self._parser, self._chat.tool_use
        for call in parser.held_calls:
            if tool_use and call.name in tool_use.strict:
                schema, name = tool_use.schemas[call.name], f"the strict tool {quoted(call.name)}"
                grammar = Grammar.of_schema(schema, name)
                error = await self._checker.output_error(grammar, call.arguments)
                if error and "grammar" not in self._model.abilities:
                    self._model.metrics.guide_violations.inc()
                    raise GuideViolation(
                        f"The model's arguments do not fit {name}, and this backend has no guided "
                        f"decoding with which to correct them: {error}."
                    )
                if error:
                    grammar = Grammar.of_schema(forced_tools.closed_object(schema), name)
                    prompt = self._so_far.before_arguments(call, parser)
                    call = await self._with_guided_arguments(call, prompt, grammar)
            self._send(Update(Token(NO_ID, ""), [call], self._tokens_used))

    async def _with_guided_arguments(
        self, call: ToolCall, prompt: Continuation, grammar: Grammar
    ) -> ToolCall:
        # With a guide, a ban on EOS or on words could forbid every token.
        request = self._next_request(prompt, min_new_tokens=0, ignore_eos=False, **NO_STOPS)
        safe = await safe_grammar(grammar, self._model, self._checker)
        request = replace(request, grammar=safe, bad_words=(), allowed_token_ids=())
        finish = await self._generate(request, None, lambda _: None)
        assert finish
        self._count(finish)
        if finish.reason == "length":
            raise _OutOfTokens
        return replace(call, arguments=JSON.to_json(finish.text))

    def _next_request(
        self, prompt: Continuation, max_tokens: int | None = None, **changes: Any
    ) -> GenerateRequest:
        """A backend request with no grammar that continues `prompt`, within the tokens left."""
        rules, used = self._request.rules, self._tokens_used
        left = min(rules.max_new_tokens - used, self._model.limits.room_after(len(prompt.ids)))
        if left < 1:
            raise _OutOfTokens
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
        self, request: GenerateRequest, tool_use: ToolUse | None, on_update: OnUpdate
    ) -> Finish | None:
        """Run one backend request, sending output to `on_update`. None if it was closed early."""
        replica = self._leg.replica if self._leg else None
        self._leg = await asyncio.to_thread(Leg, self._model, request, replica, self._tokens_used)
        self._parser = self._model.reply_parser(self._chat, tool_use, streamed=request.streamed)
        ending = (await self._run_leg(self._leg, self._parser, on_update)).ending
        is_continued = len(request.prompt_ids) > len(self._request.prompt_ids)
        if isinstance(ending, PromptTooLong) and is_continued:
            raise _OutOfTokens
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
