"""Rewriting the top level of a JSON schema with plain keywords, for readers that know no others."""

from contextlib import suppress
from typing import Any

from gateway.grammar.compiling import GuideError
from gateway.grammar.references import SchemaDocument
from gateway.grammar.schemas import Schema

UNIONS = ("anyOf", "oneOf")
MAX_PARTS = 16  # The most schemas to merge, or branches to compare, which keeps the work small.


def flattened(schema: Schema, document: SchemaDocument) -> Schema:
    """An equivalent of a schema in `document`, in which an optional value is `nullable`.

    `$ref`, `allOf`, `const` and simple unions are resolved. What cannot be stays as it is.
    """
    flat = _with_inclusions(schema, document)
    for keyword in UNIONS:
        if isinstance(branches := flat.get(keyword), list) and len(branches) <= MAX_PARTS:
            flat = _with_union(flat, keyword, [_with_inclusions(b, document) for b in branches])
    if "const" in flat:
        flat["enum"] = [flat.pop("const")]
    for keyword, null in (("type", "null"), ("enum", None)):
        if isinstance(values := flat.get(keyword), list) and null in values and len(values) > 1:
            flat |= {keyword: [value for value in values if value != null], "nullable": True}
    match flat:
        case {"type": [only]}:
            flat["type"] = only
        case {"enum": list(values)} if all(isinstance(value, str) for value in values):
            flat.setdefault("type", "string")
        case {"properties": _}:
            flat.setdefault("type", "object")
    if flat.get("default", ...) is None:  # Pydantic gives each optional field this default.
        del flat["default"]
    return flat


def _with_inclusions(schema: Any, document: SchemaDocument) -> Schema:
    """A schema merged with those that its `$ref` and `allOf` include, unless they conflict."""
    if not isinstance(schema, dict):
        return {} if schema else {"not": {}}
    merged: Schema = {}
    with suppress(GuideError):
        parts = document.expand([schema])
        if len(parts) <= MAX_PARTS and all(_merge(merged, part) for part in parts):
            return merged
    return dict(schema)


def _merge(merged: Schema, part: Any) -> bool:
    """Add a schema's own keywords to `merged`. Returns False if one has a different value there."""
    for keyword, value in part.items() if isinstance(part, dict) else ():
        match keyword, merged.get(keyword, value), value:
            case "$ref" | "allOf", _, _:
                pass
            case "properties", dict(old), dict(new) if all(
                old.get(k, new[k]) == new[k] for k in new
            ):
                merged[keyword] = old | new
            case "required", list(old), list(new):
                merged[keyword] = list(dict.fromkeys(map(str, old + new)))
            case _, old, _ if old == value or keyword in ("title", "description", "default"):
                merged[keyword] = old
            case _:
                return False
    return True


def _with_union(schema: Schema, keyword: str, branches: list[Schema]) -> Schema:
    others = [branch for branch in branches if branch.get("type") != "null"]
    rest = {key: value for key, value in schema.items() if key != keyword}
    if len(others) < len(branches):
        rest["nullable"] = True
    if len(others) == 1:
        is_resolved = not others[0].keys() & {"$ref", "allOf"}
        return rest if is_resolved and _merge(rest, others[0]) else schema
    types = [branch.get("type") for branch in others]
    if not others or not all(isinstance(name, str) for name in types):
        return schema
    has_only_types = all(len(branch) == 1 for branch in others)
    return {"type": list(dict.fromkeys(types))} | (rest if has_only_types else schema)
