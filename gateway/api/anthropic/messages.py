"""Translating Anthropic's messages and content blocks into the gateway's own `Message` type."""

import json
from collections.abc import Iterator
from typing import Any

from gateway.chat.prompt import images
from gateway.chat.reply.parts import ToolCall
from gateway.chat.request import Message
from gateway.errors import InvalidRequest, quoted

# Claude Code starts its system prompt with a line that has this prefix. The line is dropped,
# because it changes between conversations and so would spoil the backend's prefix cache.
BILLING_HEADER = "x-anthropic-billing-header:"
# The types of assistant content blocks that are skipped, as they hold nothing for this model:
# another model's encrypted thinking, and the work of tools that Anthropic's servers run.
SKIPPED_SUFFIXES = ("redacted_thinking", "_tool_use", "_tool_result")


def read_system(content: Any, where: str) -> Iterator[Message]:
    """A system prompt as one message, or as none if it has no text."""
    texts = (_read_text(block, place) for block, place in _blocks(content, where))
    if text := "\n".join(filter(None, map(_without_billing_header, texts))):
        yield Message(role="system", content=text)


def read_message(message: Any, where: str) -> Iterator[Message]:
    """Translate one of Anthropic's messages. `where` is its place in the body, for errors.

    Each tool result becomes a `Message`, and so does each of the assistant's content blocks.
    """
    match message:
        case {"role": "user", "content": content}:
            yield from _read_user_turn(content, f"{where}.content")
        case {"role": "assistant", "content": content}:
            # Start with an empty message, so that the turn survives if all its blocks are skipped.
            yield Message(role="assistant")
            for block, place in _blocks(content, f"{where}.content"):
                yield _read_assistant_block(block, place)
        case {"role": "system", "content": content}:
            yield from read_system(content, f"{where}.content")
        case _:
            raise InvalidRequest(
                f"{where} must be an object with content, and the role user, assistant or system."
            )


def _read_user_turn(content: Any, where: str) -> Iterator[Message]:
    """A user turn's tool results and then its text, as chat templates want results after calls."""
    blocks, texts = _blocks(content, where), []
    for block, place in blocks:
        match block:
            case {"type": "tool_result"}:
                yield _read_tool_result(block, place)
            case _:
                texts.append(_read_text(block, place))
    if texts or not blocks:
        yield Message(role="user", content="\n".join(texts))


def _read_tool_result(block: dict[str, Any], where: str) -> Message:
    if not isinstance(call_id := block.get("tool_use_id"), str):
        raise InvalidRequest(f"{where}.tool_use_id must be the id of a tool_use block.")
    content = "" if block.get("content") is None else block["content"]
    blocks = _blocks(content, f"{where}.content")
    text = "\n".join(_read_text(*placed, in_result=True) for placed in blocks)
    if block.get("is_error"):  # Mark a failure in the text: chat templates have no field for it.
        text = f"Error: {text}"
    return Message(role="tool", content=text, tool_call_id=call_id)


def _read_assistant_block(block: Any, where: str) -> Message:
    match block:
        case {"type": "thinking", "thinking": str(text)}:
            return Message(role="assistant", reasoning=text)
        case {"type": "thinking"}:
            raise InvalidRequest(f"{where}.thinking must be a string.")
        case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
            call = ToolCall(name, json.dumps(arguments, ensure_ascii=False), call_id)
            return Message(role="assistant", tool_calls=[call])
        case {"type": "tool_use"}:
            raise InvalidRequest(f"{where} needs an id, a name, and a JSON object as its input.")
        case {"type": str(kind)} if kind.endswith(SKIPPED_SUFFIXES):
            return Message(role="assistant")
    return Message(role="assistant", content=_read_text(block, where))


def _blocks(content: Any, where: str) -> list[tuple[Any, str]]:
    """The content blocks of a message, each with its place in the body for error messages."""
    if isinstance(content, str):
        return [({"type": "text", "text": content}, where)]
    if not isinstance(content, list):
        raise InvalidRequest(f"{where} must be a string or a list of blocks.")
    return [(block, f"{where}[{position}]") for position, block in enumerate(content)]


def _read_text(block: Any, where: str, *, in_result: bool = False) -> str:
    match block:
        case (
            {"type": "text", "text": str(text)}
            | {"type": "tool_reference", "tool_name": str(text)}
            | {"type": "document", "source": {"type": "text", "data": str(text)}}
        ):
            return text
        case {"type": "search_result", "content": content} if in_result:
            return "\n".join(_read_text(*placed) for placed in _blocks(content, f"{where}.content"))
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return images.mark(f"data:;base64,{data}", in_tool_result=in_result)
        case {"type": "image" | "document"} if in_result:
            return images.NOT_TEXT
        case {"type": "image"}:
            raise InvalidRequest(f"{where} must be an image whose source has the type base64.")
        case {"type": str(kind)} if kind != "text":
            raise InvalidRequest(
                f"{where} has the type {quoted(kind)}. Only text and images are supported."
            )
    raise InvalidRequest(f'{where} must be like {{"type": "text", "text": "Hello"}}.')


def _without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text
