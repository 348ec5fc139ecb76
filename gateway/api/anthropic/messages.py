"""Translating Anthropic's messages and content blocks into the gateway's own `Message` type."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from gateway.api.common.params.fields import MAX_TOOLS
from gateway.chat.prompt import images
from gateway.chat.reply.parts import ToolCall
from gateway.chat.request import Message, Tool, function_tool
from gateway.errors import InvalidRequest, quoted

# Claude Code starts its system prompt with a line that has this prefix. The line is dropped,
# because it changes between conversations and so would spoil the backend's prefix cache.
BILLING_HEADER = "x-anthropic-billing-header:"
# The types of assistant content blocks that are skipped, as they hold nothing for this model:
# another model's encrypted thinking, and the work of Anthropic's servers and their tools.
SKIPPED_SUFFIXES = ("redacted_thinking", "_tool_use", "_tool_result", "_tool_listing", "fallback")


class Conversation:
    """What a request's messages add up to: the gateway's messages, the tools, and an effort.

    Each tool result becomes a `Message`, and so does each of the assistant's content blocks. In the
    methods, `where` is a value's place in the body, for error messages.
    """

    def __init__(self, system: Any, tools: Sequence[Any], messages: Sequence[Any]) -> None:
        self._tools: dict[str, Tool] = {}
        self.withdrawn: set[str] = set()
        self.effort: str | None = None  # That of the last system message that has one.
        for position, tool in enumerate(tools):
            self._add_tool(tool, f"tools[{position}]")
        self.messages = self._read_system({"content": system}, "system")
        roles = (message.get("role") if isinstance(message, dict) else None for message in messages)
        last_user = max((n for n, role in enumerate(roles) if role == "user"), default=0)
        for position, message in enumerate(messages):
            self.messages += self._read(message, f"messages[{position}]", position < last_user)

    @property
    def tools(self) -> list[Tool]:
        return [tool for name, tool in self._tools.items() if name not in self.withdrawn]

    def _read(self, message: Any, where: str, is_before_user: bool) -> Iterator[Message]:
        match message:
            case {"role": "user", "content": content}:
                yield from _read_user_turn(self._blocks(content, f"{where}.content"))
            case {"role": "assistant", "content": content}:
                # Start with an empty message, so that the turn survives if all blocks are skipped.
                yield Message(role="assistant")
                for block, place in self._blocks(content, f"{where}.content"):
                    yield _read_assistant_block(block, place)
            case {"role": "system"}:
                read = self._read_system(message, f"{where}.content")
                is_cleared = is_before_user and message.get("clear_at") == "next_user_message"
                yield from () if is_cleared else read
            case _:
                raise InvalidRequest(
                    f"{where} must be an object with content, and the role user, assistant or "
                    "system."
                )

    def _read_system(self, message: dict[str, Any], where: str) -> list[Message]:
        """A system prompt as one message, or as none if it has no text."""
        match message.get("output_config"):
            case {"effort": str(effort)}:
                self.effort = effort
        content = "" if message.get("content") is None else message["content"]
        texts = (_read_text(block, place) for block, place in self._blocks(content, where))
        text = "\n".join(filter(None, map(_without_billing_header, texts)))
        return [Message(role="system", content=text)] if text else []

    def _blocks(self, content: Any, where: str) -> list[tuple[Any, str]]:
        """A message's content blocks. Those that change the tools are applied, and left out."""
        kept = []
        for block, place in _blocks(content, where):
            match block:
                case {"type": "tool_addition", "tool": {"definition": definition}}:
                    self._add_tool(definition, f"{place}.tool.definition")
                case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": name}}:
                    self.withdrawn.discard(str(name))
                case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": name}}:
                    self.withdrawn.add(str(name))
                case {"type": "tool_addition" | "tool_removal"}:
                    pass  # It refers to an MCP server, whose tools only Anthropic's servers run.
                case {"type": "compaction", "tool_changes": list(changes)}:
                    kept += [(block, place), *self._blocks(changes, f"{place}.tool_changes")]
                case _:
                    kept.append((block, place))
        return kept

    def _add_tool(self, tool: Any, where: str) -> None:
        match tool:
            case {"type": str(kind)} if kind not in ("custom", "function"):
                return  # Skip Anthropic's built-in tools, whose schemas only its models know.
            case {"name": str(name), "input_schema": dict(schema)} if name:
                description, strict = tool.get("description"), bool(tool.get("strict"))
                if not isinstance(description, str | None):
                    raise InvalidRequest(f"{where}.description must be a string.")
                self._tools[name] = function_tool(name, description, schema, strict=strict)
                self.withdrawn.discard(name)
            case _:
                raise InvalidRequest(
                    f"{where} needs a name, and a JSON schema as its input_schema."
                )
        if len(self._tools) > MAX_TOOLS:
            raise InvalidRequest(f"{where} is over the limit of {MAX_TOOLS} tools in a request.")


def _read_user_turn(blocks: list[tuple[Any, str]]) -> Iterator[Message]:
    """A user turn's tool results and then its text, as chat templates want results after calls."""
    texts = []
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
    text = _read_texts(content, f"{where}.content", in_result=True)
    # Mark a failure in the text: chat templates have no field for it.
    if block.get("is_error") or block.get("status") == "failed":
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


def _read_texts(content: Any, where: str, *, in_result: bool) -> str:
    return "\n".join(_read_text(*placed, in_result=in_result) for placed in _blocks(content, where))


def _read_text(block: Any, where: str, *, in_result: bool = False) -> str:
    match block:
        case {"type": "text", "text": str(text)} | {
            "type": "tool_reference",
            "tool_name": str(text),
        }:
            return text
        case {"type": "compaction"}:  # A summary of earlier messages, unless making it failed.
            return str(block.get("content") or "")
        case {"type": "browser_state"}:
            state = {key: block[key] for key in ("tabs", "state_changes") if key in block}
            return f"Browser state: {json.dumps(state, ensure_ascii=False)}"
        case {"type": "search_result", "content": content}:
            text = _read_texts(content, f"{where}.content", in_result=in_result)
            return _with_headings(block, text)
        case {"type": "document", "source": {"type": "content", "content": content}}:
            text = _read_texts(content, f"{where}.source.content", in_result=in_result)
            return _with_headings(block, text)
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _with_headings(block, text)
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return images.mark(f"data:;base64,{data}", in_tool_result=in_result)
        case {"type": str(kind)} if in_result and kind != "text":
            return _with_headings(block, images.NOT_TEXT)
        case {"type": "image"}:
            raise InvalidRequest(f"{where} must be an image whose source has the type base64.")
        case {"type": str(kind)} if kind != "text":
            raise InvalidRequest(
                f"{where} has the type {quoted(kind)}. Only text and images are supported."
            )
    raise InvalidRequest(f'{where} must be like {{"type": "text", "text": "Hello"}}.')


def _with_headings(block: dict[str, Any], text: str) -> str:
    """The text of a document or search result, after a line for its title, source and context."""
    given = [name for name in ("title", "source", "context") if isinstance(block.get(name), str)]
    return "\n".join([*(f"{name.title()}: {block[name]}" for name in given), text])


def _without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text
