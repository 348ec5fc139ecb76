"""Walking a JSON schema by its structure, so that names and data are never taken for keywords."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]
# JSON Schema keywords that map names to subschemas. A name may look like a keyword, as `$id` does.
NAMED_SUBSCHEMAS = {
    "properties",
    "patternProperties",
    "dependentSchemas",
    "dependencies",
    "$defs",
    "definitions",
}
# JSON Schema keywords whose value is literal data, even if the data looks like a schema.
DATA = {"const", "enum", "default", "examples", "dependentRequired"}


def transform(schema: Any, edit: Callable[[Schema], Schema]) -> Any:
    """A copy of a schema in which `edit` has replaced each subschema, the innermost first."""
    if isinstance(schema, list):
        return [transform(item, edit) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {}
    for keyword, value in schema.items():
        if keyword in DATA:
            copy[keyword] = value
        elif keyword in NAMED_SUBSCHEMAS and isinstance(value, dict):
            copy[keyword] = {name: transform(item, edit) for name, item in value.items()}
        else:
            copy[keyword] = transform(value, edit)
    return edit(copy)
