"""Removing the parts of a JSON schema that llguidance or the validator cannot compile."""

import re
from collections.abc import Callable
from typing import Any

BACKTRACKING = re.compile(r"\(\?<?[=!]|\\[1-9]")
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
LARGEST_BOUND = 2**53
# Keywords whose values are data and not schemas.
DATA = {"const", "enum", "default", "examples"}


def for_validator(schema: Any) -> Any:
    """A schema without patterns that need backtracking: look-around and back-references."""
    return _without(schema, _backtracks)


def for_guide(schema: Any) -> Any:
    """A schema without backtracking patterns, and without numeric bounds beyond 2**53."""
    return _without(
        schema, lambda key, value: _backtracks(key, value) or _is_huge_bound(key, value)
    )


def _backtracks(key: str, value: Any) -> bool:
    return key == "pattern" and isinstance(value, str) and bool(BACKTRACKING.search(value))


def _is_huge_bound(key: str, value: Any) -> bool:
    return key in BOUNDS and isinstance(value, int | float) and abs(value) > LARGEST_BOUND


def _without(node: Any, drop: Callable[[str, Any], bool]) -> Any:
    if isinstance(node, list):
        return [_without(item, drop) for item in node]
    if not isinstance(node, dict):
        return node
    kept = {key: value for key, value in node.items() if not drop(key, value)}
    return {key: value if key in DATA else _without(value, drop) for key, value in kept.items()}
