"""Removing the parts of a JSON schema that llguidance cannot compile."""

import re
from typing import Any

from gateway.grammar.schemas import Schema, transform

BACKTRACKING = re.compile(r"\(\?<?[=!]|\\[1-9]")
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
LARGEST_BOUND = 2**53


def for_guide(schema: Any) -> Any:
    """A schema without look-around or back-references, and without numeric bounds beyond 2**53."""

    def without_unsupported(node: Schema) -> Schema:
        return {key: value for key, value in node.items() if not _is_unsupported(key, value)}

    return transform(schema, without_unsupported)


def _is_unsupported(keyword: str, value: Any) -> bool:
    if keyword == "pattern":
        return isinstance(value, str) and bool(BACKTRACKING.search(value))
    return keyword in BOUNDS and isinstance(value, int | float) and abs(value) > LARGEST_BOUND
