"""What a request's `tools` and `tool_choice` mean for the generation and for reading its output."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

from gateway.chat import forced_tools
from gateway.chat.reply.tool_format import NO_FRAMING, Framing, ToolFormat
from gateway.chat.request import ChatRequest, NamedTool
from gateway.errors import InvalidRequest, quoted
from gateway.grammar.references import SchemaDocument
from gateway.grammar.schemas import Schema
from gateway.request import Grammar


@dataclass(frozen=True)
class ToolUse:
    """The tools that one reply may call, and the format in which to expect the calls."""

    format: ToolFormat
    schemas: Mapping[str, Schema]  # The schema of each tool's arguments, by the tool's name.
    parallel: bool = True
    may_stream_arguments: bool = True
    grammar: Grammar | None = None  # The grammar of a tool call that `tool_choice` forces.
    withheld: Collection[str] = ()
    framing: Framing = NO_FRAMING
    # The names of the `strict` tools, whose arguments must fit their schemas.
    strict: frozenset[str] = frozenset()
    # The special tokens in the tool-call delimiters, such as `[TOOL_CALLS]`, with their ids.
    special_markers: Mapping[str, int] = field(default_factory=dict)
    _documents: dict[str, SchemaDocument] = field(default_factory=dict)

    def with_markers(self, special_tokens: Mapping[bytes, int]) -> "ToolUse":
        """A copy that has the `special_markers` among a tokenizer's special tokens."""
        delimiters = "\n".join(chain(self.format.delimiters, *self.framing)).encode()
        markers = {token.decode(): i for token, i in special_tokens.items() if token in delimiters}
        return replace(self, special_markers=markers)

    def schema_document(self, name: str) -> SchemaDocument:
        """A tool's schema, indexed for `$ref` on first use. It is empty for an unknown tool."""
        if name not in self._documents:
            self._documents[name] = SchemaDocument(self.schemas.get(name, {}))
        return self._documents[name]


def choose_tool_use(
    request: ChatRequest, model_format: ToolFormat | None, framing: Framing
) -> ToolUse | None:
    """The callable tools and call format of a chat request. None if its reply can have no call."""
    functions = [tool["function"] for tool in request.offered_tools]
    schemas = {function["name"]: function.get("parameters") or {} for function in functions}
    schema, parallel = None, request.parallel_tool_calls
    match request.tool_choice:
        case "none" | "auto" if not schemas:
            return None
        case "auto" if model_format:
            tool_format = model_format
        case "auto":
            raise InvalidRequest(
                "The gateway could not learn how this model writes tool calls, so tool_choice must "
                "force a call. If the model writes a supported format, start the gateway with "
                "--tool-parser."
            )
        case "required" if schemas:
            schema, tool_format = forced_tools.required(schemas, parallel=parallel)
        case NamedTool(name) if name in schemas:
            schema, tool_format = forced_tools.named(name, schemas[name])
        case NamedTool(name):
            raise InvalidRequest(f"tool_choice names {quoted(name)}, which is not listed in tools.")
        case _:
            raise InvalidRequest("tool_choice forces a tool call, but the request has no tools.")
    tool_use = ToolUse(tool_format, schemas, parallel, request.may_stream_arguments)
    if schema:
        return replace(tool_use, grammar=Grammar.of_schema(schema, "tool_choice"))
    strict = frozenset(function["name"] for function in functions if function.get("strict"))
    return replace(tool_use, strict=strict, withheld=request.withheld_tools, framing=framing)
