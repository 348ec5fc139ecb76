"""A conversation's messages, as the dicts that chat templates expect."""

import hashlib
from contextlib import suppress
from typing import Any

import orjson

from gateway.chat.parts import CALL_ID_LENGTH, ToolCall
from gateway.chat.request import Message
from gateway.errors import InvalidRequest, quoted


def for_template(message: Message, position: int, *, has_developer_role: bool) -> dict[str, Any]:
    """One message for the template. `developer` becomes `system` if the template lacks it."""
    role = "system" if message.role == "developer" and not has_developer_role else message.role
    fields = {"role": role, "content": message.content, **message.extra}
    if message.tool_calls:
        fields["tool_calls"] = [_tool_call(call, position) for call in message.tool_calls]
    if message.tool_call_id is not None:
        fields["tool_call_id"] = _call_id(message.tool_call_id)
    return fields


def _tool_call(call: ToolCall, position: int) -> dict[str, Any]:
    # Templates print `arguments` with `tojson`, which would quote JSON text a second time.
    # Text that does not parse is a model's own malformed output, and is passed on as it is.
    arguments: Any = call.arguments
    with suppress(orjson.JSONDecodeError):
        arguments = orjson.loads(call.arguments)
    if not isinstance(arguments, dict | str):
        raise InvalidRequest(
            f"In messages[{position}], the arguments of {quoted(call.name)} must be a JSON object."
        )
    function = {"name": call.name, "arguments": arguments}
    return {"id": _call_id(call.id), "type": "function", "function": function}


def _call_id(given: str) -> str:
    """A tool call id as nine letters and digits, the only form that Mistral's templates accept."""
    if len(given) == CALL_ID_LENGTH and given.isascii() and given.isalnum():
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:CALL_ID_LENGTH]
