"""A chat's `tools` and `tool_choice`, as what to ask of the model and how to read its reply."""

from dataclasses import dataclass
from typing import Any

from gateway.api.params.grammars import read_grammar
from gateway.errors import InvalidRequest
from gateway.model.model import Model
from gateway.request import Grammar, mark
from gateway.tools import FORMATS, forced
from gateway.tools.calls import Format
from gateway.tools.reader import Reader

MAX_TOOLS = 256


@dataclass(frozen=True)
class ToolUse:
    form: Format
    names: frozenset[str]
    parallel: bool
    grammar: Grammar | None
    special_markers: dict[str, int]

    def reader(self) -> Reader:
        marks = {marker: mark(n) for n, marker in enumerate(self.special_markers)}
        return Reader(self.form, self.names, marks)


def read_tool_use(model: Model, tools: list[Any], choice: Any, *, parallel: bool) -> ToolUse | None:
    functions = dict(_function(tool, position) for position, tool in enumerate(tools))
    schema = None
    match choice:
        case "none":
            return None
        case "auto" if not functions:
            return None
        case "auto" if model.settings.tool_parser:
            form = FORMATS[model.settings.tool_parser]
        case "auto":
            raise InvalidRequest(
                "To let the model choose among tools, start the gateway with --tool-parser. "
                'Without it, tool_choice must be "required" or name a function.'
            )
        case "required" if functions:
            schema, form = forced.required(functions, parallel=parallel)
        case {"function": {"name": str(name)}} if name in functions:
            schema, form = forced.named(name, functions[name])
        case _:
            raise InvalidRequest(
                'tool_choice must be "none" or "auto"; or with tools, "required" or '
                '{"type": "function", "function": {"name": ONE_OF_THEM}}.'
            )
    special = model.tokenizer.special_by_piece
    markers = {
        marker: special[marker.encode()] for marker in form.markers if marker.encode() in special
    }
    grammar = read_grammar("json_schema", schema) if schema else None
    return ToolUse(form, frozenset(functions), parallel, grammar, markers)


def _function(tool: Any, position: int) -> tuple[str, dict[str, Any]]:
    match tool:
        case {"function": {"name": str(name)} as function} if name:
            if isinstance(parameters := function.get("parameters") or {}, dict):
                return name, parameters
    raise InvalidRequest(
        f'tools[{position}] must be {{"type": "function", "function": {{"name": …, '
        '"parameters": SCHEMA}}.'
    )
