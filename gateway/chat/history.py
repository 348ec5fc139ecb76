"""A conversation's messages, as the dicts that one chat template expects."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Self

from gateway.chat.parts import CALL_ID_LENGTH, ToolCall
from gateway.chat.request import Message
from gateway.chat.tool_format import DECODER
from gateway.errors import InvalidRequest, quoted

Conversation = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class HistoryFormat:
    """The form in which a chat template takes a conversation."""

    has_developer_role: bool = True
    takes_several_system_messages: bool = True
    takes_any_call_id: bool = True
    # A past call's arguments are an object if possible, since `tojson` would quote text again.
    takes_argument_objects: bool = True
    takes_argument_text: bool = True

    @classmethod
    def detect(cls, source: str, render: Callable[[Conversation], str]) -> Self:
        """Find a template's format by rendering made-up conversations.

        Its `source` alone would not do: a template may name a role, and still drop its text.
        `render` returns "" for a conversation that the template refuses.
        """
        system = Message(role="system", content="Probe one")
        developer = Message(role="developer", content="Probe two")
        user = Message(role="user", content="Hi")

        def keeps(*messages: Message) -> bool:
            prompt = render(cls().conversation([*messages, user]))
            return all(message.content in prompt for message in messages)

        def with_call(arguments: str, call_id: str = "a" * CALL_ID_LENGTH) -> str:
            turn = Message(role="assistant", tool_calls=[ToolCall("probe", arguments, call_id)])
            result = Message(role="tool", content="Done", tool_call_id=call_id)
            return render(cls().conversation([user, turn, result]))

        names_developer = "'developer'" in source or '"developer"' in source
        with_object, with_text = with_call('{"key": "value"}'), with_call('{"key": "val')
        is_object_mangled = not with_object or "{'key': 'value'}" in with_object
        refuses_id = not any(with_call(text, "call:1") for text in ("{}", "{"))
        return cls(
            has_developer_role=names_developer and keeps(developer) and keeps(system, developer),
            takes_several_system_messages=keeps(system, replace(developer, role="system")),
            takes_any_call_id=not (refuses_id and (with_object or with_text)),
            takes_argument_objects=not (is_object_mangled and with_text),
            takes_argument_text=bool(with_text),
        )

    def conversation(self, messages: Sequence[Message]) -> Conversation:
        dicts = [self._message(message, position) for position, message in enumerate(messages)]
        leading = list(takewhile(lambda message: message["role"] == "system", dicts))
        if len(leading) > 1 and not self.takes_several_system_messages:
            content = "\n\n".join(message["content"] for message in leading)
            dicts[: len(leading)] = [leading[0] | {"content": content}]
        return dicts

    def _message(self, message: Message, position: int) -> dict[str, Any]:
        is_system = message.role == "developer" and not self.has_developer_role
        fields: dict[str, Any] = {
            "role": "system" if is_system else message.role,
            "content": message.content,
        }
        fields |= message.extra
        if message.reasoning is not None:  # Templates read one name or the other.
            fields |= dict.fromkeys(("reasoning_content", "reasoning"), message.reasoning)
        if message.tool_calls:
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
            arguments = DECODER.decode(text)  # Unlike orjson, it keeps every digit of an integer.
            json.dumps(arguments, ensure_ascii=False).encode()  # Raises on a lone surrogate.
        except (ValueError, RecursionError):
            arguments = text  # A model's own malformed output must not end its conversation.
        if isinstance(arguments, dict):
            return arguments if self.takes_argument_objects else text
        if isinstance(arguments, str):
            return arguments if self.takes_argument_text else {}
        raise InvalidRequest(
            f"In messages[{position}], the arguments of {quoted(call.name)} must be a JSON object."
        )

    def _call_id(self, given: str) -> str:
        """The id itself, or nine letters and digits, which Mistral's templates require."""
        is_short = len(given) == CALL_ID_LENGTH and given.isascii() and given.isalnum()
        if self.takes_any_call_id or is_short:
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:CALL_ID_LENGTH]
