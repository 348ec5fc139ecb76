"""How each model family writes tool calls and reasoning, with one module for each family.

A module defines `TOOL_FORMAT`, `REASONING_TAGS`, or both. The module's name is then a value of
`--tool-parser` or `--reasoning-parser`, with no list to add it to.
"""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from gateway.chat.reply.tool_format import ToolFormat
from gateway.request import ReasoningTags


def _by_family(constant: str) -> dict[str, Any]:
    modules = {m.name: import_module(f"{__name__}.{m.name}") for m in iter_modules(__path__)}
    return {name: getattr(m, constant) for name, m in modules.items() if hasattr(m, constant)}


TOOL_PARSERS: dict[str, ToolFormat] = _by_family("TOOL_FORMAT")
REASONING_PARSERS: dict[str, ReasoningTags] = _by_family("REASONING_TAGS")
