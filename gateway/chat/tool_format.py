"""The description of a tool-call syntax, and JSON helpers that the model families share."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gateway import strict_json
from gateway.chat.parts import ToolCall

# The tool calls that were parsed, and any text that follows them.
ParsedCalls = tuple[list[ToolCall], str]
# Not strict, because models write raw line breaks inside JSON strings.
DECODER = strict_json.decoder(strict=False)
ESCAPES = re.compile(r"\\.", re.DOTALL)


def ends_inside_json_string(text: str) -> bool:
    return ESCAPES.sub("", text).count('"') % 2 == 1


@dataclass(frozen=True)
class ToolFormat:
    """How a model family delimits and spells a block of tool calls."""

    # Parses the text between the opening and closing delimiters. Raises ValueError if malformed.
    parse: Callable[[str], ParsedCalls]
    opener: str | None = None
    # With no closing delimiter, the tool calls run to the end of the reply.
    closer: str | None = None
    # Special tokens that occur within the calls, and that must be kept in the text given to
    # `parse`.
    inner_markers: tuple[str, ...] = ()
    # A reply that starts with this text is read as tool calls even with no opener. "" means always.
    bare_start: str | None = None
    # Given a block's text up to a closer, says whether that closer is only part of an argument.
    is_inside_value: Callable[[str], bool] = ends_inside_json_string

    @property
    def markers(self) -> list[str]:
        """Every delimiter of the format. A tokenizer may have any of them as a special token."""
        return [marker for marker in (self.opener, self.closer, *self.inner_markers) if marker]


def read_json(text: str) -> tuple[Any, str]:
    """The JSON value that `text` starts with, and the text after that value."""
    text = text.lstrip()
    value, end = DECODER.raw_decode(text)
    return value, text[end:]


def call_from_json(value: Any) -> ToolCall:
    """The call in `{"name": …, "arguments": …}`. Llama writes `parameters` for `arguments`."""
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError("a tool call must have a name")
    arguments = value.get("arguments", value.get("parameters"))
    if arguments is None and value.keys() <= {"name", "arguments", "parameters", "type", "id"}:
        arguments = {}
    if isinstance(arguments, str):  # Some models imitate OpenAI's API, and put JSON in a string.
        arguments, _ = read_json(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's arguments must be an object")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    text.encode()  # Raises ValueError on a lone surrogate, which could not be sent as UTF-8.
    return ToolCall(value["name"], text)


def parse_json_calls(text: str) -> ParsedCalls:
    """Read a block that is one JSON call, or a JSON list of calls."""
    value, rest = read_json(text)
    return list(map(call_from_json, value if isinstance(value, list) else [value])), rest
