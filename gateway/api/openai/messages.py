"""Chat messages, put as templates expect them."""

import hashlib
from contextlib import suppress
from typing import Any

import orjson

from gateway.api.params.fields import quoted
from gateway.chat.template import ChatTemplate
from gateway.errors import InvalidRequest

ROLES = ["system", "developer", "user", "assistant", "tool"]


def for_template(messages: list[Any], template: ChatTemplate) -> list[dict[str, Any]]:
    developer = "developer" if template.knows_role("developer") else "system"
    put = []
    for position, message in enumerate(messages):
        where = f"messages[{position}]"
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            raise InvalidRequest(
                f"{where} must be an object whose role is one of {', '.join(ROLES)}."
            )
        given = {name: value for name, value in message.items() if value is not None}
        if "content" not in given and given["role"] != "assistant":
            raise InvalidRequest(f"{where} has no content.")
        if calls := given.pop("tool_calls", None):
            given["tool_calls"] = [
                _call(c, where) for c in (calls if isinstance(calls, list) else [calls])
            ]
        if "tool_call_id" in given:
            given["tool_call_id"] = call_id(str(given["tool_call_id"]))
        role = developer if given["role"] == "developer" else given["role"]
        put.append(given | {"role": role, "content": _text(given.get("content", ""), where)})
    return put


def call_id(given: str) -> str:
    """Nine letters and digits, without which Mistral's templates raise."""
    is_fit = len(given) == 9 and given.isascii() and given.isalnum()
    return given if is_fit else hashlib.sha256(given.encode()).hexdigest()[:9]


def _call(call: Any, where: str) -> dict[str, Any]:
    """Templates write `arguments` with `tojson`, and would quote a string a second time."""
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
            with suppress(orjson.JSONDecodeError):
                arguments = orjson.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict | str):  # A string is a model's own broken JSON.
                put = {"name": name, "arguments": arguments}
                return {"id": call_id(str(call.get("id"))), "type": "function", "function": put}
    raise InvalidRequest(f"Each tool call of {where} needs a name, and a JSON object as arguments.")


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"{where}.content must be a string or a list of text parts.")
    return "\n".join(_part_text(part, where) for part in content)


def _part_text(part: Any, where: str) -> str:
    match part:
        case (
            str(text)
            | {"type": "text", "text": str(text)}
            | {"type": "refusal", "refusal": str(text)}
        ):
            return text
        case {"type": str(kind)} if kind != "text":
            raise InvalidRequest(
                f"{where} has a part of type {quoted(kind)}. Only text is supported."
            )
    raise InvalidRequest(f'Each part of {where} must be like {{"type": "text", "text": "Hello"}}.')
