"""Translating OpenAI's chat messages into the gateway's own `Message` type."""

from typing import Any, get_args

import orjson

from gateway.api.common import custom_tools
from gateway.chat.prompt import images
from gateway.chat.reply.parts import ToolCall
from gateway.chat.request import Message, Role
from gateway.errors import InvalidRequest, quoted

ROLES = get_args(Role)


def read_message(message: Any, where: str) -> Message:
    """Translate one of OpenAI's chat messages. `where` is its place in the body, for errors."""
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise InvalidRequest(f"{where} must be an object whose role is one of {', '.join(ROLES)}.")
    fields = {name: value for name, value in message.items() if value is not None}
    role = fields.pop("role")
    if "content" not in fields and role != "assistant":
        raise InvalidRequest(f"{where} has no content.")
    content, call_id = fields.pop("content", ""), fields.pop("tool_call_id", "")
    calls = fields.pop("tool_calls", None) or []
    thoughts = [fields.pop(name) for name in ("reasoning_content", "reasoning") if name in fields]
    return Message(
        role=role,
        content=_read_content(content, where, in_result=role == "tool"),
        reasoning=next((text for text in thoughts if text and isinstance(text, str)), None),
        tool_calls=[_read_call(c, where) for c in (calls if isinstance(calls, list) else [calls])],
        tool_call_id=str(call_id),
        tool_name=str(fields.get("name", "")),
        extra=fields,
    )


def _read_call(call: Any, where: str) -> ToolCall:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
            # Arguments are JSON text in OpenAI's API, but some clients send an object.
            text = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
            return ToolCall(name, text, _id_of(call))
        case {"custom": {"name": str(name), "input": str(text)}}:
            return ToolCall(name, custom_tools.arguments_for(text), _id_of(call))
    raise InvalidRequest(f"Each tool call of {where} needs a function with a name and arguments.")


def _id_of(call: dict[str, Any]) -> str:
    return "" if call.get("id") is None else str(call["id"])


def _read_content(content: Any, where: str, *, in_result: bool) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"{where}.content must be a string or a list of parts.")
    return "\n".join(_read_part(part, where, in_result) for part in content)


def _read_part(part: Any, where: str, in_result: bool) -> str:
    match part:
        case (
            str(text)
            | {"type": "text", "text": str(text)}
            | {"type": "refusal", "refusal": str(text)}
        ):
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return images.mark(url, in_tool_result=in_result)
        case {"type": str(kind)} if in_result and kind != "text":
            return images.NOT_TEXT
        case {"type": "image_url"}:
            raise InvalidRequest(
                f"An image_url of {where} needs a url, such as data:image/png;base64,…."
            )
        case {"type": str(kind)} if kind != "text":
            raise InvalidRequest(
                f"{where} has a part of type {quoted(kind)}. Only text and image_url are supported."
            )
    raise InvalidRequest(f'Each part of {where} must be like {{"type": "text", "text": "Hello"}}.')
