"""Translating the Responses API's input items into the gateway's own `Message` type."""

import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gateway.api.common import custom_tools
from gateway.api.responses.tools import Toolbox, function_name
from gateway.chat.prompt import images
from gateway.chat.reply.parts import ToolCall
from gateway.chat.request import Message
from gateway.errors import InvalidRequest, quoted

ROLES = ("system", "developer", "user", "assistant")
TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
# The types of input items that are skipped, as they hold nothing for this model: the work of tools
# that OpenAI's servers run, and encrypted summaries.
SKIPPED_TYPES = re.compile(r"\w+_call(_output)?|mcp_\w+|\w*compaction\w*")
PACKED = "base64:"
OWN_REASONING_ID = re.compile(r"rs_[0-9a-f]{24}_\d+")


class Continued(NamedTuple):
    """A request's own `input`, after the `earlier` items of the conversation that it continues."""

    earlier: list[Any]
    input: Any


class InputItems:
    """What a request's input items add up to: messages, tools, and changes of the settings."""

    def __init__(self, tools: Sequence[Any], given: Any) -> None:
        """`given` is the request's `input`, or a `Continued`."""
        earlier, items = given if isinstance(given, Continued) else ([], given)
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not isinstance(items, list):
            raise InvalidRequest("input must be a string or a list of items.")
        self.items = earlier + items
        self.toolbox = Toolbox()
        self.toolbox.add(tools, "tools")
        # The effort and the text format of the last configuration_update items that have them.
        self.effort: str | None = None
        self.text_format: Any = None
        read = [self._read_item(item, "An item of the previous response") for item in earlier]
        read += [self._read_item(item, f"input[{n}]") for n, item in enumerate(items)]
        self.messages = list(filter(None, read))

    def _read_item(self, item: Any, where: str) -> Message | None:
        """`where` is the item's place in the body, for error messages."""
        if not isinstance(item, dict):
            raise InvalidRequest(f'{where} must be like {{"role": "user", "content": "Hello"}}.')
        match item_type(item):
            case "message":
                return _read_message(item, where)
            case "reasoning":
                field = "content" if item.get("content") else "summary"
                text = images.MARK.sub("", _read_text(item.get(field) or "", f"{where}.{field}"))
                text = text or _unpacked(item.get("encrypted_content"))
                return Message(role="assistant", reasoning=text) if text else None
            case "function_call" | "custom_tool_call":
                return Message(role="assistant", tool_calls=[_read_call(item, where)])
            case "function_call_output" | "custom_tool_call_output":
                return _read_result(item, where)
            case "agent_message":
                return _read_agent_message(item, where)
            case "current_time_reminder":
                now = _string(item, "current_time", where)
                return Message(role="developer", content=f"The current time is {now}.")
            case "additional_tools" | "tool_search_output":
                self.toolbox.add(item.get("tools") or [], f"{where}.tools")
            case "configuration_update":
                self._update(item, where)
            # An agent's loop can go on without reasoning that is no longer stored.
            case "item_reference" if not OWN_REASONING_ID.fullmatch(str(item.get("id"))):
                raise InvalidRequest(
                    f"{where} is an item_reference to an item that this server does not have. Send "
                    "the item itself, as most clients do when store is false."
                )
            case kind if kind != "item_reference" and not SKIPPED_TYPES.fullmatch(kind[:100]):
                raise InvalidRequest(
                    f"{where} has the type {quoted(kind)}, which is not supported."
                )
        return None

    def _update(self, item: dict[str, Any], where: str) -> None:
        reasoning, text = item.get("reasoning") or {}, item.get("text") or {}
        if not (isinstance(reasoning, dict) and isinstance(text, dict)):
            raise InvalidRequest(f"{where}.reasoning and {where}.text must be objects.")
        if reasoning.get("experimental"):
            raise InvalidRequest(f"{where}.reasoning.experimental is not supported. Leave it out.")
        if reasoning.get("effort") is not None:
            self.effort = _string(reasoning, "effort", f"{where}.reasoning")
        self.text_format = text.get("format") or self.text_format
        self.toolbox.update(item.get("tools") or {}, f"{where}.tools")


def packed(reasoning: str) -> str:
    """Reasoning as `encrypted_content`, the only form in which some clients send it back.

    It is encoded and not encrypted, since the client is shown the reasoning anyway.
    """
    return PACKED + base64.b64encode(reasoning.encode()).decode()


def _unpacked(content: Any) -> str:
    with suppress(ValueError):
        if isinstance(content, str) and content.startswith(PACKED):
            return base64.b64decode(content.removeprefix(PACKED)).decode()
    return ""


def item_type(item: dict[str, Any]) -> str:
    is_bare_id = "id" in item and "role" not in item
    return str(item.get("type") or ("item_reference" if is_bare_id else "message"))


def _read_message(item: dict[str, Any], where: str) -> Message:
    if item.get("role") not in ROLES:
        raise InvalidRequest(
            f"{where}.role must be one of {', '.join(ROLES)}. A tool's result is an item of the "
            "type function_call_output."
        )
    if item.get("tool_calls"):
        raise InvalidRequest(f"{where}.tool_calls must be sent as items of the type function_call.")
    return Message(role=item["role"], content=_read_text(item.get("content"), f"{where}.content"))


def _read_agent_message(item: dict[str, Any], where: str) -> Message | None:
    """Read a message from another agent as a user message, without its encrypted parts."""
    content = item.get("content") or ""
    if isinstance(content, list):
        content = [p for p in content if not (isinstance(p, dict) and "encrypted_content" in p)]
    text = _read_text(content, f"{where}.content")
    return Message(role="user", content=text) if text else None


def _read_call(item: dict[str, Any], where: str) -> ToolCall:
    _string(item, "name", where)
    arguments = item.get("arguments") or ""
    if item["type"] == "custom_tool_call":
        arguments = custom_tools.arguments_for(_string(item, "input", where))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return ToolCall(function_name(item), arguments, str(item.get("call_id") or ""))


def _read_result(item: dict[str, Any], where: str) -> Message:
    return Message(
        role="tool",
        content=_read_text(item.get("output"), f"{where}.output", in_result=True),
        tool_call_id=str(item.get("call_id") or ""),
        tool_name=function_name(item) if item.get("name") else "",
    )


def _read_text(content: Any, where: str, *, in_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"{where} must be a string or a list of text parts.")
    return "\n".join(_read_part(part, f"{where}[{n}]", in_result) for n, part in enumerate(content))


def _read_part(part: Any, where: str, in_result: bool) -> str:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(url)}:
            return images.mark(url, in_tool_result=in_result)
        case {"type": str(kind)} if in_result and kind not in TEXT_PARTS:
            return images.NOT_TEXT
        case {"type": "input_image"}:
            raise InvalidRequest(f"{where} needs an image_url, such as data:image/png;base64,….")
        case {"type": str(kind)} if kind not in TEXT_PARTS:
            raise InvalidRequest(
                f"{where} has the type {quoted(kind)}. Only text and images are supported."
            )
        case {"text": str(text)}:
            return text
    raise InvalidRequest(f'{where} must be like {{"type": "input_text", "text": "Hello"}}.')


def _string(item: dict[str, Any], field: str, where: str) -> str:
    if not isinstance(value := item.get(field), str):
        raise InvalidRequest(f"{where}.{field} must be a string.")
    return value
