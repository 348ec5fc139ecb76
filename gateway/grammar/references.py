"""Following `$ref` and `allOf` in a JSON schema."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote, urldefrag, urljoin

from gateway.errors import quoted
from gateway.grammar.compiling import GuideError
from gateway.grammar.schemas import Schema, transform


class SchemaDocument:
    """A caller's whole JSON schema, in which each `$ref` is resolved locally and never fetched."""

    def __init__(self, schema: Any) -> None:
        root_id = schema.get("$id") if isinstance(schema, dict) else None
        self._base = urldefrag(root_id).url if isinstance(root_id, str) else ""
        self._named: dict[str, Any] = {}
        self.field_names: dict[str, None] = {}  # The keys of all its `properties`, in order.
        self.root = transform(schema, self._register)
        self._named[self._base] = self.root

    def expand(self, schemas: list[Any]) -> list[Any]:
        """The given schemas, plus every schema that they include through `$ref` or `allOf`."""
        found: dict[int, Any] = {}
        waiting = schemas[::-1]
        while waiting:
            schema = waiting.pop()
            if not isinstance(schema, dict | bool):
                raise GuideError(f"a schema must be an object, not {quoted(str(schema))}")
            if id(schema) not in found:
                found[id(schema)] = schema
                if isinstance(schema, dict):
                    waiting += reversed(self._included(schema))
        return list(found.values())

    def at(self, pointer: str) -> Any:
        """Copy the schema for embedding at `pointer` in another one, with each `$ref` adjusted."""
        paths = {id(node): path for node, path in _with_paths(self.root, pointer)}

        def relocate(schema: Schema) -> Schema:
            if isinstance(reference := schema.get("$ref"), str):
                schema["$ref"] = paths[id(self._look_up(reference))]
            return {key: value for key, value in schema.items() if key not in ("$id", "$anchor")}

        return transform(self.root, relocate)

    def _included(self, schema: Schema) -> list[Any]:
        parts = schema.get("allOf")
        included = list(parts) if isinstance(parts, list) else []
        return [self._look_up(schema["$ref"]), *included] if "$ref" in schema else included

    def _register(self, schema: Schema) -> Schema:
        if isinstance(fields := schema.get("properties"), dict):
            self.field_names |= dict.fromkeys(fields)
        for keyword, prefix in (("$id", ""), ("$anchor", "#")):
            if isinstance(name := schema.get(keyword), str):
                self._named[self._absolute(prefix + name)] = schema
        return schema

    def _absolute(self, uri: str) -> str:
        return self._base + uri if uri.startswith("#") else urljoin(self._base, uri)

    def _look_up(self, reference: Any) -> Any:
        uri = self._absolute(str(reference))
        if uri in self._named:
            return self._named[uri]
        document, _, pointer = uri.partition("#")
        if document not in self._named:
            raise GuideError(
                f"$ref {quoted(reference)} is outside the schema, and the gateway does not fetch it"
            )
        target, (anchor, *steps) = self._named[document], unquote(pointer).split("/")
        try:
            if anchor:
                raise KeyError(anchor)
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise GuideError(f"$ref {quoted(reference)} points to nothing in the schema") from None
        return target


def _with_paths(node: Any, path: str) -> Iterator[tuple[Any, str]]:
    """Every value in a JSON document, with its JSON pointer as a URI fragment."""
    yield node, path
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            step = quote(str(key).replace("~", "~0").replace("/", "~1"), safe="$")
            yield from _with_paths(child, f"{path}/{step}")
