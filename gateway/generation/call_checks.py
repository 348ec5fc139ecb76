"""Checking a reply's tool calls against their schemas, and repairing those that are faulty.

A call is checked as soon as it is whole, in a subprocess, while the reply goes on. One that is
malformed or does not fit has its arguments generated again under its schema, once, after the
backend's request has ended. All that follows a call waits for it, so that the order stays.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from dataclasses import replace

from gateway.chat.forced_tools import closed_object
from gateway.chat.prepared import PreparedChat
from gateway.chat.reply.parts import MalformedCall, Part, Text, ToolCall
from gateway.errors import GatewayError, GuideViolation, quoted
from gateway.generation.update import OnUpdate, Update
from gateway.grammar.checker import GrammarChecker
from gateway.model.model import Model
from gateway.request import Grammar
from gateway.stream import Token
from gateway.stream.events import NO_ID

# A repair may take this many tokens more than the faulty call has characters. A model that goes on
# and on inside a string would otherwise keep the client waiting until the context is full.
REPAIR_MARGIN = 256

Call = ToolCall | MalformedCall
# Generates the arguments of the call that has this id again, under a grammar and a token limit.
Regenerate = Callable[[str, Grammar, int | None], Awaitable[str]]


class OutOfTokens(Exception):
    """The token limit or the context leaves no room for the reply's next backend request."""


def checks_calls(chat: PreparedChat, model: Model) -> bool:
    """Whether a reply's tool calls are checked, because they must fit or could be repaired."""
    tool_use = chat.free_tool_use
    return bool(tool_use and (tool_use.strict or "grammar" in model.abilities))


class CallChecks:
    """Passes one reply's updates on to `send`. Give each to `add`, and `finish` after each leg."""

    def __init__(
        self, model: Model, chat: PreparedChat, checker: GrammarChecker, send: OnUpdate
    ) -> None:
        self._model, self._chat, self._checker, self._send = model, chat, checker, send
        tool_use = chat.tool_use
        self._schemas = tool_use.schemas if tool_use else {}
        self._strict = tool_use.strict if tool_use else frozenset()
        self._takes_one_call = bool(tool_use and not tool_use.parallel)
        self._waiting: deque[Update] = deque()  # Each has at most one part.
        self._fault: str | None = None  # That of the first update that is waiting.
        self._checking: asyncio.Task[None] | None = None
        self._context = copy_context()  # The request's, since `add` is called from gRPC's reader.
        self.has_sent_call = False

    def add(self, update: Update) -> None:
        is_plain = not self._waiting
        for part in update.parts:
            is_plain = is_plain and not isinstance(part, Call)
        if is_plain:
            self._send(update)
            return
        self._waiting.append(replace(update, parts=update.parts[:1]))
        for part in update.parts[1:]:
            self._waiting.append(Update(Token(NO_ID, ""), [part], update.generated_tokens))
        if not self._fault and (not self._checking or self._checking.done()):
            self._checking = asyncio.create_task(self._send_until_fault(), context=self._context)

    async def finish(self, regenerate: Regenerate | None) -> None:
        """Send all that is left. `regenerate` is None after an error, when nothing is repaired."""
        if self._checking:
            await self._checking
        while self._fault:
            update, fault, self._fault = self._waiting.popleft(), self._fault, None
            [call] = update.parts
            assert isinstance(call, Call)
            repaired = await self._repaired(call, fault, regenerate) if regenerate else None
            self._pass_on(replace(update, parts=[repaired] if repaired else self._as_it_was(call)))
            await self._send_until_fault()

    def cancel(self) -> None:
        if self._checking:
            self._checking.cancel()

    async def _send_until_fault(self) -> None:
        while self._waiting:
            match self._waiting[0].parts:
                case [ToolCall() | MalformedCall()] if self.has_sent_call and self._takes_one_call:
                    self._waiting[0].parts = []
                case [ToolCall() | MalformedCall() as call]:
                    if fault := await self._fault_in(call):
                        self._fault = fault
                        return
            self._pass_on(self._waiting.popleft())

    def _pass_on(self, update: Update) -> None:
        self.has_sent_call |= any(isinstance(part, ToolCall) for part in update.parts)
        self._send(update)

    async def _fault_in(self, call: Call) -> str | None:
        """Why a call must be generated again, or None if it is to be sent as it is."""
        if isinstance(call, MalformedCall):
            return "it is malformed"
        is_checked = call.name in self._strict or "grammar" in self._model.abilities
        if not (is_checked and (schema := self._schemas.get(call.name))):
            return None
        return await self._checker.output_error(Grammar.of_schema(schema, "tools"), call.arguments)

    async def _repaired(self, call: Call, fault: str, regenerate: Regenerate) -> ToolCall | None:
        """The call with new arguments, or None. Raises instead if a strict tool's do not fit."""
        must_fit = call.name in self._strict and isinstance(call, ToolCall)
        tool, metrics = f"the strict tool {quoted(call.name)}", self._model.metrics
        if "grammar" not in self._model.abilities:
            if not must_fit:
                return None
            metrics.guide_violations.inc()
            raise GuideViolation(
                f"The model's arguments do not fit {tool}, and this backend has no guided "
                f"decoding with which to correct them: {fault}."
            )
        grammar = Grammar.of_schema(closed_object(self._schemas[call.name]), tool)
        size = len(call.arguments if isinstance(call, ToolCall) else call.text)
        try:
            text = await regenerate(call.id, grammar, None if must_fit else size + REPAIR_MARGIN)
        except (GatewayError, OutOfTokens):
            metrics.unrepaired_calls.inc()
            if must_fit:
                raise
            return None
        metrics.repaired_calls.inc()
        return ToolCall(call.name, text, call.id)

    def _as_it_was(self, call: Call) -> list[Part]:
        """What the client gets of a faulty call. Beside a response_format, it gets no text."""
        if isinstance(call, MalformedCall):
            return [] if self._chat.may_call_instead else [Text(call.text)]
        return [] if call.name in self._strict else [call]
