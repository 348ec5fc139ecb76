"""The JSON types that a tool's schema allows an argument, for models that write values unquoted."""

from collections.abc import Iterator
from typing import Any

from gateway.grammar.compiling import GuideError
from gateway.grammar.references import SchemaDocument
from gateway.grammar.schemas import Schema

TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


def json_type(value: Any) -> str:
    return TYPES.get(type(value), "number")


def argument_types(document: SchemaDocument, key: str) -> set[str]:
    """The JSON types that a tool's schema lists for an argument, with `integer` as `number`."""
    try:
        schemas = [s for tool in _branches(document, [document.root]) for s in _for_key(tool, key)]
        types = {name for schema in _branches(document, schemas) for name in _named_types(schema)}
    except GuideError:  # Ignore an invalid schema, which a non-strict tool may have.
        return set()
    return {"number" if name == "integer" else name for name in types}


def _branches(document: SchemaDocument, schemas: list[Any]) -> Iterator[Schema]:
    """The given JSON schemas and all they reach through `$ref`, `allOf`, `anyOf` and `oneOf`."""
    seen: set[int] = set()
    while schemas:
        expanded, schemas = document.expand(schemas), []
        for schema in expanded:
            if isinstance(schema, dict) and id(schema) not in seen:
                seen.add(id(schema))
                schemas += _listed(schema.get("anyOf")) + _listed(schema.get("oneOf"))
                yield schema


def _for_key(schema: Schema, key: str) -> list[Any]:
    properties = schema.get("properties")
    if isinstance(properties, dict) and key in properties:
        return [properties[key]]
    return _listed(schema.get("additionalProperties"))


def _named_types(schema: Schema) -> list[str]:
    values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
    # `nullable: true` is how an OpenAPI schema allows null.
    nullable = ["null"] if schema.get("nullable") else []
    return [*map(str, _listed(schema.get("type"))), *map(json_type, values), *nullable]


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
