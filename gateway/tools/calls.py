"""What a format is, and the JSON that they all have in common."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn


class ToolCall(NamedTuple):
    name: str
    arguments: str  # As JSON.


Parsed = tuple[list[ToolCall], str]  # The calls, and any text after them.


@dataclass(frozen=True)
class Format:
    parse: Callable[[str], Parsed]  # What follows the opener. It raises ValueError if malformed.
    opener: str | None = None
    closer: str | None = None  # Without one, the calls run to the end of the text.
    inner_markers: tuple[str, ...] = ()
    bare_start: str | None = None  # A reply that starts with this needs no opener; "" is any.

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.opener, self.closer, *self.inner_markers) if marker]


def first_json(text: str) -> tuple[Any, str]:
    """The value that `text` starts with, and the rest."""
    text = text.lstrip()
    value, end = json.JSONDecoder(parse_constant=_not_json, strict=False).raw_decode(text)
    return value, text[end:]


def call_of(value: Any) -> ToolCall:
    """From `{"name": …, "arguments": …}`, which Llama spells with `parameters`."""
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError("a call must have a name")
    arguments = value.get("arguments", value.get("parameters"))
    if arguments is None and value.keys() <= {"name", "arguments", "parameters", "type", "id"}:
        arguments = {}
    if isinstance(arguments, str):  # ModelRegistry copy this from OpenAI's own form.
        arguments, _ = first_json(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments must be an object")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    text.encode()  # A lone surrogate could not be sent.
    return ToolCall(value["name"], text)


def listed_calls(text: str) -> Parsed:
    values, rest = first_json(text)
    return [call_of(value) for value in (values if isinstance(values, list) else [values])], rest


def _not_json(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
