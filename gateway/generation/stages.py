"""A chat reply that may take several requests to the backend, one after another.

A backend applies a guide from a request's first token to its last. So whatever must be free, such
as the reasoning, is a request of its own, and the next one continues from it on the same replica.
The client sees one generation, with one limit, one usage and one ending. docs/agents.md lists the
stages.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gateway.chat import forced_tools
from gateway.chat.prepared import PreparedChat
from gateway.chat.prompt.continuation import Continuation
from gateway.chat.reply.parts import Text, ToolCall
from gateway.chat.reply.syntax.literals import JSON
from gateway.chat.tool_use import ToolUse
from gateway.errors import GatewayError, GuideViolation, InternalError, PromptTooLong, quoted
from gateway.generation.chat.plain import ChatGeneration, Output
from gateway.generation.leg import Ending, Leg
from gateway.model.model import Model
from gateway.request import Grammar, Request
from gateway.stream import Finish

log = logging.getLogger(__name__)

# Under response_format, this much text may come before a tool call. Any more is an answer.
LONGEST_PREAMBLE = 1000
JSON_STARTS = ("{", "[", "```")
NO_STOPS: dict[str, Any] = {"stop": (), "stop_token_sequences": ()}


class _OutOfTokens(Exception):
    """The token limit or the context leaves no room for the next request."""


class StagedGeneration(ChatGeneration):
    """Runs a reply's stages in a task. Within a stage, tokens are pushed as in any generation."""

    def __init__(self, model: Model, request: Request, chat: PreparedChat) -> None:
        # The leg made here is never started. It refuses at once a request or a guide that the
        # backend cannot take. A strict tool's schema is compiled only if a call must be corrected.
        super().__init__(model, request, chat)
        self._context = Continuation.of(request, model.tokenizer, chat.protected_tokens)
        # The counts of the stages that are part of the reply. A discarded stage adds nothing.
        self._tokens_used = self._reasoning_tokens = 0
        self._prompt_tokens = len(request.prompt_ids)
        self._leg_ending: asyncio.Future[Ending | None] | None = None
        self._take: Callable[[list[Output]], None] = self._send  # Gets the current stage's output.
        self._has_ended = False

    def _cancel(self) -> None:
        self._has_ended = True
        self._task.cancel()
        super()._cancel()

    def _fail(self, error: GatewayError) -> None:
        if self._leg_ending and not self._leg_ending.done():
            self._leg.fail(error)
        self._task.cancel()
        self._end(error)

    def _run(self) -> None:
        self._task = asyncio.create_task(self._run_stages())

    async def _run_stages(self) -> None:
        chat = self._chat
        try:
            finish = await self._think() if chat.thinks_first else None
            if not finish and chat.may_call_instead:
                finish = await self._try_tool_calls()
            self._end(finish or await self._answer())
        except _OutOfTokens:
            self._end(Finish("length", "", 0, None, 0))
        except GatewayError as error:
            self._end(error)
        except Exception:
            log.exception("Unexpected error between the stages of a chat reply")
            self._end(InternalError())

    async def _think(self) -> Finish | None:
        """Generate the reasoning alone. Returns a finish only if that ends the whole reply."""
        chat, budget = self._chat, self._chat.thinking_budget
        if budget == 0:
            self._context = self._context.after_reasoning("", [], is_cut=True)
            return None
        output: list[Output] = []
        sent = 0

        def send_once_reasoning(new: list[Output]) -> None:
            nonlocal sent
            output.extend(new)
            if sent or any(token.reasoning for token, _ in new):
                unsent, sent = output[sent:], len(output)
                self._send(unsent)

        request = self._request(self._context, budget, reasoning_only=True, **NO_STOPS)
        finish = await self._run_leg(request, chat.free_tool_use, send_once_reasoning)
        assert finish
        is_cut = finish.ended_in_reasoning or finish.reason == "length"
        if not (is_cut or finish.reasoning_tokens):
            return None  # The model went straight to its answer, which the next stage starts anew.
        self._send(output[sent:])
        self._tokens_used = finish.generated_tokens if is_cut else finish.reasoning_tokens
        self._reasoning_tokens = self._tokens_used
        if finish.reason == "eos_token" and (self._parser.has_tool_calls or not chat.grammar):
            await self._send_strict_calls()
            return finish
        thought = "".join(token.reasoning for token, _ in output)
        ids = [token.id for token, _ in output]
        self._context = self._context.after_reasoning(thought, ids, is_cut=is_cut)
        return None

    async def _try_tool_calls(self) -> Finish | None:
        """Let the model call tools. If it starts to answer instead, discard that, and return None.

        Text beside the calls is dropped, since clients parse any content by response_format.
        """
        held: list[Output] = []
        preamble = ""

        def send_once_calling(new: list[Output]) -> None:
            nonlocal held, preamble
            calls = [Output(t, [p for p in parts if not isinstance(p, Text)]) for t, parts in new]
            if self._parser.has_tool_calls:
                unsent, held = held + calls, []
                self._send(unsent)
                return
            held += calls
            preamble += "".join(p.text for _, parts in new for p in parts if isinstance(p, Text))
            if len(preamble) > LONGEST_PREAMBLE or preamble.lstrip().startswith(JSON_STARTS):
                self._abandon_leg()

        request = self._request(self._context)
        finish = await self._run_leg(request, self._chat.tool_use, send_once_calling)
        is_call_cut_off = finish and finish.reason == "length" and self._parser.ended_in_call
        if not (finish and (self._parser.has_tool_calls or is_call_cut_off)):
            return None
        self._count(finish)
        await self._send_strict_calls()
        return finish

    async def _answer(self) -> Finish:
        chat = self._chat
        context = self._context.at_answer() if chat.grammar else self._context
        request = replace(self._request(context), grammar=chat.grammar)
        tool_use = None if chat.may_call_instead else chat.tool_use
        finish = await self._run_leg(request, tool_use, self._send)
        assert finish
        self._count(finish)
        await self._send_strict_calls()
        return finish

    async def _send_strict_calls(self) -> None:
        """Send the calls that the parser held. Arguments that do not fit are generated again."""
        parser, tool_use = self._parser, self._chat.tool_use
        for call in parser.held_calls:
            if tool_use and call.name in tool_use.strict:
                schema, name = tool_use.schemas[call.name], f"the strict tool {quoted(call.name)}"
                checker = self.model.grammar_checker
                error = await checker.output_error(Grammar.of_schema(schema, name), call.arguments)
                if error and "grammar" not in self.model.abilities:
                    self.model.metrics.guide_violations.inc()
                    raise GuideViolation(
                        f"The model's arguments do not fit {name}, and this backend has no guided "
                        f"decoding with which to correct them: {error}."
                    )
                if error:
                    grammar = Grammar.of_schema(forced_tools.closed_object(schema), name)
                    context = self._context.before_arguments(call, parser)
                    call = await self._with_guided_arguments(call, context, grammar)
            self._send([Output.without_token([call])])

    async def _with_guided_arguments(
        self, call: ToolCall, context: Continuation, grammar: Grammar
    ) -> ToolCall:
        # With a guide, a ban on EOS or on words could forbid every token.
        request = self._request(context, min_new_tokens=0, ignore_eos=False, **NO_STOPS)
        request = replace(request, grammar=grammar, bad_words=())
        finish = await self._run_leg(request, None, lambda _: None)
        assert finish
        self._count(finish)
        if finish.reason == "length":
            raise _OutOfTokens
        return replace(call, arguments=JSON.to_json(finish.text))

    def _request(
        self, context: Continuation, max_tokens: int | None = None, **changes: Any
    ) -> Request:
        """A request with no guide that continues `context`, within what is left of the limit."""
        rules, used = self.request.rules, self._tokens_used
        left = min(rules.max_new_tokens - used, self.model.limits.room_after(len(context.ids)))
        if left < 1:
            raise _OutOfTokens
        left = min(left, max_tokens or left)
        min_tokens = min(max(rules.min_new_tokens - used, 0), left)
        changes = {"min_new_tokens": min_tokens, "thinking": context.thinking} | changes
        return replace(
            self.request,
            prompt_ids=context.ids,
            prompt_text=context.text,
            rules=replace(rules, max_new_tokens=left, **changes),
            grammar=None,
        )

    async def _run_leg(
        self, request: Request, tool_use: ToolUse | None, take: Callable[[list[Output]], None]
    ) -> Finish | None:
        """Run one request, and pass its output to `take`. Returns None if it was abandoned."""
        leg = await asyncio.to_thread(
            Leg, self.model, request, replica=self._leg.replica, tokens_before=self._tokens_used
        )
        await leg.prepare()
        self._leg, self._parser, self._take = leg, self._new_parser(tool_use), take
        self._leg_ending = asyncio.get_running_loop().create_future()
        leg.start(self._telemetry, self._on_tokens)
        ending = await self._leg_ending
        is_continued = len(request.prompt_ids) > len(self.request.prompt_ids)
        if isinstance(ending, PromptTooLong) and is_continued:
            raise _OutOfTokens
        if isinstance(ending, GatewayError):
            raise ending
        if ending and not is_continued:
            self._prompt_tokens = ending.prompt_tokens  # A text backend may report its own count.
        return ending

    def _on_output(self, output: list[Output], ending: Ending | None) -> None:
        if output:
            self._take(output)
        if ending is not None and self._leg_ending and not self._leg_ending.done():
            self._leg_ending.set_result(ending)

    def _abandon_leg(self) -> None:
        self._leg.cancel()
        if self._leg_ending and not self._leg_ending.done():
            self._leg_ending.set_result(None)

    def _count(self, finish: Finish) -> None:
        self._tokens_used += finish.generated_tokens
        self._reasoning_tokens += finish.reasoning_tokens

    def _send(self, output: list[Output], ending: Ending | None = None) -> None:
        if not self._has_ended and (output or ending is not None):
            self._has_ended = ending is not None
            super()._send(output, ending)

    def _end(self, ending: Ending) -> None:
        self._leg.cancel()
        if isinstance(ending, GatewayError):
            self._send([], ending)
            return
        whole = replace(
            ending,
            generated_tokens=self._tokens_used,
            reasoning_tokens=self._reasoning_tokens,
            prompt_tokens=self._prompt_tokens,
        )
        self._send([Output.without_token([])], whole)
