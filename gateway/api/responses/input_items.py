"""Translating the Responses API's input items into the gateway's own `Message` type."""

import json
import re
from typing import Any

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
JSON_NON_OBJECT = re.compile(r"\[.*\]|true|false|-?\d[\d.eE+-]*", re.DOTALL)
OWN_REASONING_ID = re.compile(r"rs_[0-9a-f]{24}_\d+")


def read_item(item: Any, where: str, toolbox: Toolbox) -> Message | None:
    """Translate one item of a request's `input`, and add any tools that it declares to `toolbox`.

    `where` is the item's place in the body, for error messages.
    """
    if not isinstance(item, dict):
        raise InvalidRequest(f'{where} must be like {{"role": "user", "content": "Hello"}}.')
    is_bare_id = "id" in item and "role" not in item
    match item.get("type") or ("item_reference" if is_bare_id else "message"):
        case "message":
            return _read_message(item, where)
        case "reasoning":
            field = "content" if item.get("content") else "summary"
            text = _read_text(item.get(field) or "", f"{where}.{field}")
            return Message(role="assistant", reasoning=text) if text else None
        case "function_call" | "custom_tool_call":
            return Message(role="assistant", tool_calls=[_read_call(item, where)])
        case "function_call_output" | "custom_tool_call_output":
            text = _read_text(item.get("output"), f"{where}.output", in_result=True)
            return Message(role="tool", content=text, tool_call_id=_string(item, "call_id", where))
        case "agent_message":
            return _read_agent_message(item, where)
        case "additional_tools" | "tool_search_output":
            toolbox.add(item.get("tools") or [], f"{where}.tools")
        # An item_reference is refused, unless it points to reasoning that this gateway returned.
        # The Vercel AI SDK sends those by default, and the prompt can do without them.
        case "item_reference" if not OWN_REASONING_ID.fullmatch(str(item.get("id"))):
            raise InvalidRequest(
                f"{where} is an item_reference, but this server stores no responses. Send the "
                "item itself; most clients do so when store is false."
            )
        case kind if kind != "item_reference" and not SKIPPED_TYPES.fullmatch(str(kind)[:100]):
            raise InvalidRequest(
                f"{where} has the type {quoted(str(kind))}, which is not supported."
            )
    return None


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
        arguments = {"input": _string(item, "input", where)}
    if isinstance(arguments, dict):
        arguments = json.dumps(arguments, ensure_ascii=False)
    # A tool call's arguments may be invalid JSON, because a model's own malformed call must not end
    # its conversation. Only a JSON array, boolean or number is refused.
    if not isinstance(arguments, str) or JSON_NON_OBJECT.fullmatch(arguments.strip()):
        raise InvalidRequest(f"{where}.arguments must be a JSON object, as text.")
    return ToolCall(function_name(item), arguments, _string(item, "call_id", where))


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
        case {"type": "input_image" | "input_file" | "encrypted_content"} if in_result:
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
