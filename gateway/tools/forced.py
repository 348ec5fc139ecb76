"""A `tool_choice` that leaves no choice: the schema that enforces it, and the result's format."""

from typing import Any

from gateway.tools.calls import Format, Parsed, call_of, first_json, listed_calls

COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}


def named(name: str, parameters: dict[str, Any]) -> tuple[dict[str, Any], Format]:
    def parse(text: str) -> Parsed:
        arguments, rest = first_json(text)
        return [call_of({"name": name, "arguments": arguments})], rest

    return _arguments(parameters), Format(parse, bare_start="")


def required(tools: dict[str, dict[str, Any]], *, parallel: bool) -> tuple[dict[str, Any], Format]:
    definitions, calls = {}, []
    for number, (name, parameters) in enumerate(tools.items()):
        place = f"#/$defs/tool{number}"
        definitions[f"tool{number}"] = _moved(_arguments(parameters), place)
        fields = {"name": {"const": name}, "arguments": {"$ref": place}}
        calls.append(_arguments({"properties": fields, "required": [*fields]}))
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    return schema | ({} if parallel else {"maxItems": 1}), Format(listed_calls, bare_start="")


def _arguments(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function takes no arguments but those it lists, unless its schema says so."""
    closed = {} if parameters.keys() & COMBINING else {"additionalProperties": False}
    return {"type": "object"} | closed | parameters


def _moved(node: Any, place: str) -> Any:
    """A schema whose references still hold when it stands at `place` in a larger one."""
    if isinstance(node, list):
        return [_moved(item, place) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _moved(value, place) for key, value in node.items() if key != "$id"}
    if isinstance(target := node.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = place + target[1:]
    return moved
