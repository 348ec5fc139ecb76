"""What a tool's schema says of an argument, for models that write values unquoted."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from gateway.grammar.compiling import GuideError
from gateway.grammar.references import SchemaDocument
from gateway.grammar.schemas import Schema

TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


def json_type(value: Any) -> str:
    return TYPES.get(type(value), "number")


@dataclass(frozen=True)
class ValueSchema:
    """The schemas that may apply to a tool's arguments, or to one value inside them."""

    document: SchemaDocument
    schemas: list[Any]

    @classmethod
    def of(cls, document: SchemaDocument) -> Self:
        return cls(document, [document.root])

    @cached_property
    def types(self) -> set[str]:
        """The JSON types that the schemas list, with `integer` as `number`."""
        types = {name for schema in self._branches for name in _named_types(schema)}
        return {"number" if name == "integer" else name for name in types}

    def child(self, key: str | None) -> "ValueSchema":
        """The schemas of an object's field, or with None those of a list's items."""
        return ValueSchema(self.document, [s for own in self._branches for s in _for_key(own, key)])

    def rules_out(self, key: str) -> bool:
        """Whether the schemas list their fields, and this is not among them."""
        listed = [s["properties"] for s in self._branches if isinstance(s.get("properties"), dict)]
        return bool(listed) and not any(key in fields for fields in listed)

    @cached_property
    def _branches(self) -> list[Schema]:
        try:
            return list(_branches(self.document, self.schemas))
        except GuideError:  # Ignore an invalid schema, which a non-strict tool may have.
            return []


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


def _for_key(schema: Schema, key: str | None) -> list[Any]:
    if key is None:
        return _listed(schema.get("items"))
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
