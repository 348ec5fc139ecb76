"""Enforcing a `tool_choice` that is `required` or names a tool, by structured output.

Each public function returns the JSON schema to enforce, and the format that reads the result.
"""

from typing import Any

from gateway.chat.tool_format import (
    ParsedCalls,
    ToolFormat,
    call_from_json,
    parse_json_calls,
    read_json,
)
from gateway.json_schema import Schema, transform

# Keywords that can allow properties which the schema's own `properties` does not list.
COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}


def named(name: str, parameters: Schema) -> tuple[Schema, ToolFormat]:
    """The model writes only the arguments of the named tool."""

    def parse(text: str) -> ParsedCalls:
        arguments, rest = read_json(text)
        return [call_from_json({"name": name, "arguments": arguments})], rest

    return _closed_object(parameters), ToolFormat(parse, bare_start="")


def required(tools: dict[str, Schema], *, parallel: bool) -> tuple[Schema, ToolFormat]:
    """The model writes a JSON list of one or more calls to any of the tools."""
    definitions, calls = {}, []
    for number, (name, parameters) in enumerate(tools.items()):
        pointer = f"#/$defs/tool{number}"
        definitions[f"tool{number}"] = _relocated(_closed_object(parameters), pointer)
        fields = {"name": {"const": name}, "arguments": {"$ref": pointer}}
        calls.append(_closed_object({"properties": fields, "required": [*fields]}))
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    if not parallel:
        schema["maxItems"] = 1
    return schema, ToolFormat(parse_json_calls, bare_start="")


def _closed_object(schema: Schema) -> Schema:
    """An object schema that allows only its listed properties, unless it says otherwise itself."""
    if schema.keys() & {*COMBINING, "additionalProperties"}:
        return {"type": "object"} | schema
    closed = {"type": "object", "additionalProperties": False} | schema
    match {"properties": {}} | schema:
        case {"required": list(names), "properties": dict(described)}:
            # A required property that is not described may have any value.
            missing = [name for name in names if isinstance(name, str) and name not in described]
            closed["properties"] = described | {name: {} for name in missing}
    return closed


def _relocated(schema: Schema, pointer: str) -> Any:
    """A schema with each local `$ref` rewritten, so it can be embedded at `pointer` in another."""

    def relocate(node: Schema) -> Schema:
        node.pop("$id", None)
        if isinstance(target := node.get("$ref"), str) and target.startswith("#"):
            node["$ref"] = pointer + target[1:]
        return node

    return transform(schema, relocate)
