"""Enforcing a `tool_choice` that is `required` or names a tool, by structured output.

`named` and `required` return the JSON schema to enforce, and the format that reads the result.
"""

from dataclasses import dataclass

from gateway.chat.reply.syntax.json_calls import JsonCall, read_json_arguments
from gateway.chat.reply.syntax.reader import Reader, Reading
from gateway.chat.reply.tool_format import CallBuilder, ToolFormat
from gateway.errors import InvalidRequest, quoted
from gateway.grammar.compiling import GuideError
from gateway.grammar.references import SchemaDocument
from gateway.grammar.schemas import Schema

# JSON Schema keywords that can allow properties which a schema's own `properties` does not list.
COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}


@dataclass(frozen=True)
class _OnlyArguments:
    """The syntax of a call to the one tool that was asked for."""

    name: str
    delimiters = ()

    def read(self, reader: Reader, call: CallBuilder) -> Reading[None]:
        call.set_name(self.name, "")
        call.start()
        yield from read_json_arguments(reader, call.write)


def named(name: str, parameters: Schema) -> tuple[Schema, ToolFormat]:
    """The schema and format for a `tool_choice` that names a tool: the output is its arguments."""
    return closed_object(parameters), ToolFormat(_OnlyArguments(name), bare_start="")


def required(tools: dict[str, Schema], *, parallel: bool) -> tuple[Schema, ToolFormat]:
    """The schema and format for `tool_choice: required`: the output is a JSON list of calls."""
    definitions, calls = {}, []
    for number, (name, parameters) in enumerate(tools.items()):
        pointer = f"#/$defs/tool{number}"
        try:
            definitions[f"tool{number}"] = SchemaDocument(closed_object(parameters)).at(pointer)
        except GuideError as error:
            raise InvalidRequest(f"In the parameters of {quoted(name)}, {error}.") from error
        fields = {"name": {"const": name}, "arguments": {"$ref": pointer}}
        calls.append(closed_object({"properties": fields, "required": [*fields]}))
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    if not parallel:
        schema["maxItems"] = 1
    return schema, ToolFormat(JsonCall(), bare_start="")


def closed_object(schema: Schema) -> Schema:
    """A tool's JSON schema with unlisted properties forbidden, unless the schema may allow them."""
    if schema.keys() & {*COMBINING, "additionalProperties"}:
        return {"type": "object"} | schema
    closed = {"type": "object", "additionalProperties": False} | schema
    match {"properties": {}} | schema:
        case {"required": list(names), "properties": dict(described)}:
            # A property that is in `required` but not in `properties` is allowed, with any value.
            missing = [name for name in names if isinstance(name, str) and name not in described]
            closed["properties"] = described | {name: {} for name in missing}
    return closed
