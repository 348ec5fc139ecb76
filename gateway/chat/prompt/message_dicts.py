"""A fitted `Message` as the dict that a chat template reads."""

import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from gateway import strict_json
from gateway.chat.prompt import images
from gateway.chat.prompt.traits import Traits
from gateway.chat.prompt.user_text import UserText
from gateway.chat.reply.parts import ToolCall
from gateway.chat.request import Message

# The names under which templates read a message's reasoning. The last is Cohere's.
THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
NO_ARGUMENTS = ("", "null", "[]")  # PHP, among others, writes an empty object as [].


def _exact_number(text: str) -> float | Decimal:
    """Parse a JSON number as a float, as templates expect, or as a Decimal to keep all digits."""
    return number if Decimal(repr(number := float(text))) == Decimal(text) else Decimal(text)


# The decoder of tool-call arguments allows raw line breaks in strings, because models write them.
DECODER = strict_json.decoder(strict=False, parse_float=_exact_number)


def as_dict(message: Message, traits: Traits, user_text: UserText, image: str) -> dict[str, Any]:
    """`image` is the text that the template writes for an image."""
    escape = user_text.escape
    fields = escape(dict(message.extra)) if message.extra else {}
    if thought := message.reasoning and escape(message.reasoning):
        fields |= dict.fromkeys(THOUGHT_FIELDS, thought)
    if message.tool_calls:
        fields["tool_calls"] = [_call(call, traits, escape) for call in message.tool_calls]
    if message.role == "tool":
        fields["tool_call_id"] = escape(message.tool_call_id)
        if traits.results == "named_tool":
            fields["name"] = escape(message.tool_name)
    text = user_text.escape_content(message)
    content: Any = text or (traits.content_without_text if message.tool_calls else "")
    if traits.content == "parts" or (message.role == "user" and images.END in text):
        content = images.as_parts(text)
    elif images.END in text:
        # Few templates take image parts outside user messages, so write the placeholder as text.
        content = images.MARK.sub(lambda _: image, text)
    if thought and traits.thoughts == "part":
        content = [
            {"type": "thinking", "thinking": thought},
            *(images.as_parts(text) if text else ()),
        ]
    return {"role": message.role, "content": content} | fields


def _call(call: ToolCall, traits: Traits, escape: Callable[[Any], Any]) -> dict[str, Any]:
    text = "{}" if call.arguments.strip() in NO_ARGUMENTS else call.arguments
    arguments: Any = text if traits.arguments == "json" else as_object(text)
    if traits.arguments == "strings":
        arguments = {key: as_string(value) for key, value in arguments.items()}
    function = {"name": escape(call.name), "arguments": escape(arguments)}
    return {"id": escape(call.id), "type": "function", "function": function}


def as_object(text: str) -> dict[str, Any]:
    """Parse a call's arguments. If a model wrote no JSON object, its text becomes one argument."""
    if text.strip() in NO_ARGUMENTS:
        return {}
    try:
        arguments = DECODER.decode(text)  # Unlike orjson, DECODER keeps a number's every digit.
        if "\\u" in text:
            as_string(arguments).encode()  # This raises on a lone surrogate, which is not UTF-8.
    except (ValueError, ArithmeticError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": text}


def as_string(value: Any) -> str:
    if isinstance(value, str | Decimal):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=str)
