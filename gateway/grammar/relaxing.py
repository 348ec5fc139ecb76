"""Removing the parts of a JSON schema that llguidance cannot compile."""

import re
from typing import Any

from gateway.grammar.schemas import transform

BACKTRACKING = re.compile(r"\(\?<?[=!]|\\[1-9]")
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
LARGEST_BOUND = 2**53


def for_guide(schema: Any) -> Any:
    """A schema without look-around or back-references, and without numeric bounds beyond 2**53."""
    return transform(schema, lambda node: {k: v for k, v in node.items() if _is_supported(k, v)})


def _is_supported(keyword: str, value: Any) -> bool:
    if keyword == "pattern":
        return not (isinstance(value, str) and BACKTRACKING.search(value))
    return not (keyword in BOUNDS and isinstance(value, int | float) and abs(value) > LARGEST_BOUND)
