"""A conversation's messages, as the dicts that one chat template expects."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain, takewhile
from typing import Any, Self

from gateway import strict_json
from gateway.chat.reply.parts import CALL_ID_LENGTH, ToolCall
from gateway.chat.request import Message, Tool
from gateway.errors import InvalidRequest, quoted

Conversation = list[dict[str, Any]]
EMPTY_TOOL_FIELDS = {"description": "", "parameters": {"type": "object", "properties": {}}}


def _exact_number(text: str) -> float | Decimal:
    """Parse a JSON number as a float, as templates expect, or as a Decimal to keep all digits."""
    return number if Decimal(repr(number := float(text))) == Decimal(text) else Decimal(text)


# The decoder of tool-call arguments allows raw line breaks in strings, because models write them.
DECODER = strict_json.decoder(strict=False, parse_float=_exact_number)


@dataclass(frozen=True, kw_only=True)
class HistoryFormat:
    """The form in which a chat template takes a conversation."""

    has_developer_role: bool = True
    takes_several_system_messages: bool = True
    has_tool_role: bool = True
    # Whether past tool calls go in a message's content, in Hermes's tags, as SmolLM3 expects.
    takes_calls_as_content: bool = False
    takes_parallel_calls: bool = True
    takes_any_call_id: bool = True
    # Past tool-call arguments are passed as a dict if possible: `tojson` would quote a string.
    takes_argument_objects: bool = True
    takes_argument_text: bool = True
    # Whether the chat template accepts a tool with no description or parameters.
    takes_bare_tools: bool = True

    @classmethod
    def detect(cls, source: str, render: Callable[..., str]) -> Self:
        """Find which forms of message a chat template accepts, by rendering probe conversations.

        The Jinja `source` alone would not do: a template may name a role, and still drop its text.
        `render` takes a conversation and optionally a tool, and returns "" if the template raises.
        """
        system = Message(role="system", content="Probe one")
        developer = Message(role="developer", content="Probe two")
        user = Message(role="user", content="Hi")

        def keeps(*messages: Message) -> bool:
            prompt = render(cls().conversation([*messages, user]))
            return all(message.content in prompt for message in messages)

        def with_calls(*calls: ToolCall) -> str:
            results = [Message(role="tool", content="Probe done", tool_call_id=c.id) for c in calls]
            turn = Message(role="assistant", tool_calls=calls)
            return render(cls().conversation([user, turn, *results]))

        def with_call(arguments: str, call_id: str = "a" * CALL_ID_LENGTH) -> str:
            return with_calls(ToolCall("probe", arguments, call_id))

        bare_tool = {"type": "function", "function": {"name": "probe"}}
        names_developer = "'developer'" in source or '"developer"' in source
        with_object, with_text = with_call('{"key": "value"}'), with_call('{"key": "val')
        is_object_mangled = not with_object or "{'key': 'value'}" in with_object
        refuses_id = not any(with_call(text, "call:1") for text in ("{}", "{"))
        first, second = ToolCall("first_probe", "{}"), ToolCall("second_probe", "{}")
        loses_calls = (
            "Probe done" in (with_first := with_calls(first)) and first.name not in with_first
        )
        loses_second = first.name in with_first and second.name not in with_calls(first, second)
        return cls(
            has_developer_role=names_developer and keeps(developer) and keeps(system, developer),
            takes_several_system_messages=keeps(system, replace(developer, role="system")),
            has_tool_role="Probe done" in with_object or not with_object,
            takes_calls_as_content="<tool_call>" in source and loses_calls,
            takes_parallel_calls=not loses_second,
            takes_any_call_id=not (refuses_id and (with_object or with_text)),
            takes_argument_objects=not (is_object_mangled and with_text),
            takes_argument_text=bool(with_text),
            takes_bare_tools=bool(render(cls().conversation([user]), bare_tool)),
        )

    def tools(self, tools: Any) -> Any:
        """The tools, with an empty description and parameters added if the template needs them."""
        if self.takes_bare_tools or not isinstance(tools, list):
            return tools
        return list(map(_with_all_fields, tools))

    def conversation(self, messages: Sequence[Message]) -> Conversation:
        dicts = [self._message(message, position) for position, message in enumerate(messages)]
        if not self.takes_parallel_calls:
            dicts = _one_call_a_turn(dicts)
        leading = list(takewhile(lambda message: message["role"] == "system", dicts))
        if len(leading) > 1 and not self.takes_several_system_messages:
            content = "\n\n".join(message["content"] for message in leading)
            dicts[: len(leading)] = [leading[0] | {"content": content}]
        return dicts

    def _message(self, message: Message, position: int) -> dict[str, Any]:
        roles = {
            "developer": "developer" if self.has_developer_role else "system",
            "tool": "tool" if self.has_tool_role else "user",
        }
        fields: dict[str, Any] = {
            "role": roles.get(message.role, message.role),
            "content": message.content,
        }
        fields |= message.extra
        if message.reasoning is not None:  # Chat templates read reasoning under either of two keys.
            fields |= dict.fromkeys(("reasoning_content", "reasoning"), message.reasoning)
            # gpt-oss's template reads `thinking`, but raises if a tool call also has content.
            if not (message.content and message.tool_calls):
                fields["thinking"] = message.reasoning
        if message.tool_calls and self.takes_calls_as_content:
            texts = [message.content, *map(_in_hermes_tags, message.tool_calls)]
            fields["content"] = "\n".join(filter(None, texts))
        elif message.tool_calls:
            fields["tool_calls"] = [self._tool_call(call, position) for call in message.tool_calls]
        if message.tool_call_id is not None:
            fields["tool_call_id"] = self._call_id(message.tool_call_id)
        return fields

    def _tool_call(self, call: ToolCall, position: int) -> dict[str, Any]:
        function = {"name": call.name, "arguments": self._arguments(call, position)}
        return {"id": self._call_id(call.id), "type": "function", "function": function}

    def _arguments(self, call: ToolCall, position: int) -> dict[str, Any] | str:
        text = "{}" if call.arguments.strip() in ("", "null") else call.arguments
        try:
            arguments = DECODER.decode(text)  # Unlike orjson, DECODER keeps a number's every digit.
            # Encode the arguments only to raise on a lone surrogate, which is not valid UTF-8.
            json.dumps(arguments, ensure_ascii=False, default=str).encode()
        except (ValueError, ArithmeticError, RecursionError):
            # Keep a model's malformed tool-call arguments as text, so that its chat can go on.
            arguments = text
        if isinstance(arguments, dict):
            return arguments if self.takes_argument_objects else text
        if isinstance(arguments, str):
            return arguments if self.takes_argument_text else {}
        raise InvalidRequest(
            f"In messages[{position}], the arguments of {quoted(call.name)} must be a JSON object."
        )

    def _call_id(self, given: str) -> str:
        """A tool call's id, hashed to nine characters if the template needs that (Mistral's)."""
        is_short = len(given) == CALL_ID_LENGTH and given.isascii() and given.isalnum()
        if self.takes_any_call_id or is_short:
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:CALL_ID_LENGTH]


def _in_hermes_tags(call: ToolCall) -> str:
    name, arguments = json.dumps(call.name, ensure_ascii=False), call.arguments.strip() or "{}"
    return f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'


def _one_call_a_turn(conversation: Conversation) -> Conversation:
    """The conversation with parallel tool calls split: one call a turn, followed by its result."""
    turns: Conversation = []
    rest = deque(conversation)
    while rest:
        message = rest.popleft()
        if len(calls := message.get("tool_calls", [])) < 2:
            turns.append(message)
            continue
        results = defaultdict(list)
        while rest and rest[0]["role"] == "tool":
            results[rest[0].get("tool_call_id")].append(rest.popleft())
        for call in calls:
            turns += [message | {"tool_calls": [call]}, *results.pop(call["id"], [])]
            message = {"role": "assistant", "content": ""}
        turns += chain.from_iterable(results.values())
    return turns


def _with_all_fields(tool: Tool) -> Tool:
    match tool:
        case {"function": dict(function)}:
            given = {name: value for name, value in function.items() if value not in (None, {})}
            filled = given | {n: v for n, v in EMPTY_TOOL_FIELDS.items() if n not in given}
            return {**tool, "function": filled}
    return tool
