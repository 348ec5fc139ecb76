"""A model's `response_template`, which transformers uses to parse its replies with regexes.

Those regexes cannot parse a stream in linear time, or type a value by its schema. So they are used
backwards, to write made-up replies, from which the format is learnt as it is from a chat template.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from gateway.chat.learning.reasoning import tags_for
from gateway.chat.prompt.message_dicts import as_object, as_string
from gateway.chat.reply.parts import ToolCall
from gateway.chat.reply.tool_format import Framing
from gateway.request import ReasoningTags

# Python's regex parser. The module is private, so tests/grammar has a test of it.
PARSER = import_module("re._parser")
THOUGHT_FIELDS = ("thinking", "reasoning_content", "reasoning")
# The calls of families whose chat templates write none, by a tag that only their templates have.
CALLS_BY_HINT: dict[str, dict[str, Any]] = {
    "<tool_call>": {"open": "<tool_call>\n", "close": "\n</tool_call>", "repeats": True},
    "<|tool_call|>": {"open": "<|tool_call|>"},
    "<|tool_list_start|>": {
        "open": "<|tool_call_start|>",
        "close": "<|tool_call_end|>",
        "content": "python-call-list",
    },
}


class ResponseTemplate:
    """Writes the parts of a reply as a `response_template` describes them."""

    def __init__(self, spec: Any) -> None:
        fields = spec.get("fields") if isinstance(spec, dict) else None
        listed = fields.items() if isinstance(fields, dict) else ()
        self._fields = {name: field for name, field in listed if isinstance(field, dict)}

    @classmethod
    def for_calls(cls, own: "ResponseTemplate", source: str) -> "ResponseTemplate | None":
        """A model's own template if it describes calls, or else that of a family that we know."""
        if own.write_calls([ToolCall("probe", "{}")]):
            return own
        known = (field for hint, field in CALLS_BY_HINT.items() if hint in source)
        return next((cls({"fields": {"tool_calls": field}}) for field in known), None)

    @property
    def reasoning_tags(self) -> ReasoningTags | None:
        for name in THOUGHT_FIELDS:
            opening, closing = (text.strip() for text in self._around(name))
            if opening and closing:
                return tags_for(opening, closing)
        return None

    @property
    def framing(self) -> Framing:
        opening, closing = (text.strip() for text in self._around("content"))
        return Framing((opening,), (closing,) if closing else ()) if opening else Framing()

    def write_calls(self, calls: Sequence[ToolCall], own: Callable[[str], str] = str) -> str:
        """A reply with these calls, or "" if none can be made. `own` is applied to the markup."""
        if not (field := self._fields.get("tool_calls")):
            return ""
        text = []
        try:
            for group in [[call] for call in calls] if field.get("repeats") else [calls]:
                opening, closing = self._around("tool_calls", name=group[0].name)
                text += [own(opening), _content(field, group), own(closing)]
        except (LookupError, TypeError, AttributeError, re.error):  # It is not as specified.
            return ""
        return "".join(text)

    def _around(self, field_name: str, **groups: str) -> tuple[str, str]:
        def example(side: str) -> str:
            literal, pattern = field.get(side), field.get(f"{side}_pattern")
            if isinstance(pattern, str):
                return _example(pattern, groups)
            return str(next(iter(literal), "") if isinstance(literal, list) else literal or "")

        field = self._fields.get(field_name, {})
        return example("open"), example("close")


def _content(field: Mapping[str, Any], calls: Sequence[ToolCall]) -> str:
    options, arguments = field.get("content_args", {}), as_object(calls[0].arguments)
    match field.get("content", "json"):
        case "xml-inline":
            pairs = ({"key": key, "value": as_string(value)} for key, value in arguments.items())
            return "".join(_example(options["tag_pattern"], pair) for pair in pairs)
        case "python-call-list":
            return f"[{', '.join(map(_python_call, calls))}]"
        case "json":
            objects = [_json_value(field.get("transform"), call) for call in calls]
            return _notation(objects[0] if field.get("repeats") else objects, options)
    raise LookupError


def _python_call(call: ToolCall) -> str:
    pairs = (f"{key}={_notation(value, {})}" for key, value in as_object(call.arguments).items())
    return f"{call.name}({', '.join(pairs)})"


def _json_value(transform: Any, call: ToolCall) -> Any:
    """The JSON that `transform` would turn into this call."""
    function = transform.get("function", transform) if isinstance(transform, dict) else None
    arguments = as_object(call.arguments)
    if not isinstance(function, dict):
        return {"name": call.name, "arguments": arguments}
    if function["arguments"] == "{content}":
        return arguments
    name_key, arguments_key = (
        function[part].strip("{}").removeprefix("content.") for part in ("name", "arguments")
    )
    return {name_key: call.name, arguments_key: arguments}


def _notation(value: Any, options: Mapping[str, Any]) -> str:
    """A value as JSON, with the keys and the quotes that a field's `content_args` ask for."""
    if isinstance(value, dict):
        key_of = str if options.get("unquoted_keys") else lambda key: _notation(key, {})
        return (
            "{" + ", ".join(f"{key_of(k)}: {_notation(v, options)}" for k, v in value.items()) + "}"
        )
    if isinstance(value, list):
        return f"[{', '.join(_notation(item, options) for item in value)}]"
    if not isinstance(value, str):
        return as_string(value)
    quotes = options.get("string_delims")
    return value.join(quotes[0]) if quotes else json.dumps(value, ensure_ascii=False)


def _example(pattern: str, groups: Mapping[str, str]) -> str:
    """A text that matches a regex, in which its named groups have these values."""
    try:
        parsed = PARSER.parse(pattern)
    except re.error:  # It uses syntax that only the `regex` package has.
        return ""
    values = {number: groups.get(name) for name, number in parsed.state.groupdict.items()}

    def text_of(items: Any) -> str:
        return "".join(text_of_one(str(kind), detail) for kind, detail in items)

    def text_of_one(kind: str, detail: Any) -> str:
        match kind:
            case "LITERAL":
                return chr(detail)
            case "SUBPATTERN":
                return (
                    text_of(detail[-1]) if values.get(detail[0]) is None else str(values[detail[0]])
                )
            case "BRANCH":
                return max(map(text_of, detail[1]), key=len)
            case "MAX_REPEAT" | "MIN_REPEAT":
                # Optional white space is written, so that it is learnt as padding around a value.
                once = text_of(detail[2])
                return once if once.isspace() else once * detail[0]
            case "IN":
                return "\n" if "CATEGORY_SPACE" in str(detail[0]) else text_of(detail[:1]) or "0"
        return ""

    return text_of(parsed)
