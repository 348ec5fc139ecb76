"""What a request's `tools` and `tool_choice` mean for the generation and for reading its output."""

from collections.abc import Mapping
from dataclasses import dataclass

from gateway.chat import forced_tools
from gateway.chat.request import ChatRequest, NamedTool
from gateway.chat.tool_format import ToolFormat
from gateway.errors import InvalidRequest, quoted
from gateway.request import Grammar


@dataclass(frozen=True)
class ToolUse:
    """The tools that one reply may call, and the format in which to expect the calls."""

    format: ToolFormat
    names: frozenset[str]
    parallel: bool
    grammar: Grammar | None  # The grammar that enforces a call, if `tool_choice` forces one.
    # The format's delimiters that are special tokens of this model, with their token ids.
    special_markers: Mapping[str, int]


def choose_tool_use(
    request: ChatRequest, model_format: ToolFormat | None, special_tokens: Mapping[bytes, int]
) -> ToolUse | None:
    """The tool use that a request asks for, or None if its reply cannot contain a call."""
    functions = [tool["function"] for tool in request.offered_tools]
    schemas = {function["name"]: function.get("parameters") or {} for function in functions}
    schema = None
    match request.tool_choice:
        case "none" | "auto" if not schemas:
            return None
        case "auto" if model_format:
            tool_format = model_format
        case "auto":
            raise InvalidRequest(
                "To let the model choose among tools, start the gateway with --tool-parser. "
                "Without that flag, tool_choice must force a call."
            )
        case "required" if schemas:
            schema, tool_format = forced_tools.required(
                schemas, parallel=request.parallel_tool_calls
            )
        case NamedTool(name) if name in schemas:
            schema, tool_format = forced_tools.named(name, schemas[name])
        case NamedTool(name):
            raise InvalidRequest(f"tool_choice names {quoted(name)}, which is not listed in tools.")
        case _:
            raise InvalidRequest("tool_choice forces a tool call, but the request has no tools.")
    markers = {
        marker: special_tokens[marker.encode()]
        for marker in tool_format.markers
        if marker.encode() in special_tokens
    }
    grammar = Grammar.of_schema(schema, "tool_choice") if schema else None
    return ToolUse(tool_format, frozenset(schemas), request.parallel_tool_calls, grammar, markers)
