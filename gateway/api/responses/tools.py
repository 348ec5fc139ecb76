"""The Responses API's tools, as the plain functions that a chat template can list."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import orjson

from gateway.api.common.params.fields import MAX_TOOLS
from gateway.chat.request import NamedTool, Tool, ToolChoice, function_tool
from gateway.errors import InvalidRequest, quoted

# The longest name of a tool or namespace. A namespace's name is repeated for each of its tools.
MAX_NAME_LENGTH = 256
# OpenAI's custom tools take free text. The model is shown a function with that as its one argument.
CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


class ClientTool(NamedTuple):
    """A tool as the client knows it, and the function that the model is shown in its place."""

    name: str
    namespace: str | None
    is_custom: bool
    function: Tool


class Toolbox:
    """A request's tools, by the names under which the model calls them."""

    def __init__(self) -> None:
        self.tools: dict[str, ClientTool] = {}

    def add(self, tools: Any, where: str, namespace: str | None = None, preface: str = "") -> None:
        """Validate and add a list of tools. `preface` goes before the first one's description."""
        if not isinstance(tools, list):
            raise InvalidRequest(f"{where} must be a list of tools.")
        for position, tool in enumerate(tools):
            place = f"{where}[{position}]"
            match tool:
                case {"name": str(name)} if len(name) > MAX_NAME_LENGTH:
                    raise InvalidRequest(f"{place}.name has over {MAX_NAME_LENGTH} characters.")
                case {"type": "namespace", "name": str(name)} if name and namespace is None:
                    self.add(tool.get("tools"), f"{place}.tools", name, _description(tool, place))
                case {"type": "function" | "custom", "name": str(name)} if name:
                    self._add_one(tool, place, namespace, preface)
                    preface = ""
                case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                    continue  # Skip hosted tools, which only OpenAI's servers can run.
                case _:
                    raise InvalidRequest(
                        f'{place} must be like {{"type": "function", "name": …, "parameters": '
                        "SCHEMA}, with the name at the top level."
                    )

    def offer(self, choice: Any) -> tuple[list[Tool], ToolChoice]:
        """Parse a request's `tool_choice`, and return the functions to show the model with it."""
        functions = {name: tool.function for name, tool in self.tools.items()}
        match choice:
            case "required" if not functions:
                raise InvalidRequest(
                    "tool_choice is required, but there is no function or custom tool to call. "
                    "This server skips hosted tools."
                )
            case "none" | "auto" | "required":
                return list(functions.values()), choice
            case {"type": "function" | "custom", "name": str()}:
                return list(functions.values()), NamedTool(self._chosen_name(choice))
            case {"type": "allowed_tools", "tools": list(allowed)}:
                mode: ToolChoice = choice.get("mode") or "auto"
                if mode in ("none", "auto", "required"):
                    names = self._names_among(allowed)
                    return [tool for name, tool in functions.items() if name in names], mode
        raise InvalidRequest(
            'tool_choice must be "none", "auto", "required", {"type": "function", "name": …}, or '
            "have the type custom or allowed_tools. A hosted tool cannot be chosen."
        )

    def _add_one(
        self, tool: dict[str, Any], where: str, namespace: str | None, preface: str
    ) -> None:
        is_custom, descriptions = tool["type"] == "custom", [preface, _description(tool, where)]
        schema = CUSTOM_SCHEMA if is_custom else tool.get("parameters")
        if not isinstance(schema, dict | None):
            raise InvalidRequest(f"{where}.parameters must be a JSON schema.")
        match tool.get("format"):
            case {"type": "grammar", "syntax": str(syntax), "definition": str(grammar)}:
                descriptions.append(f"The input must follow this {syntax} grammar:\n{grammar}")
        name = function_name({"name": tool["name"], "namespace": namespace})
        earlier = self.tools.get(name)
        if earlier and (earlier.namespace, earlier.is_custom) != (namespace, is_custom):
            raise InvalidRequest(
                f"{where} and another tool would both be shown to the model as {quoted(name)}. "
                "Rename one."
            )
        description = "\n\n".join(filter(None, descriptions)) or tool.get("description")
        function = function_tool(name, description, schema, strict=bool(tool.get("strict")))
        self.tools[name] = ClientTool(tool["name"], namespace, is_custom, function)
        if len(self.tools) > MAX_TOOLS:
            raise InvalidRequest(f"{where} is over the limit of {MAX_TOOLS} tools in a request.")

    def _chosen_name(self, choice: dict[str, Any]) -> str:
        """The function that `tool_choice` names, which needs a namespace only if ambiguous."""
        if (name := function_name(choice)) in self.tools:
            return name
        fitting = [shown for shown, tool in self.tools.items() if tool.name == name]
        return fitting[0] if len(fitting) == 1 else name

    def _names_among(self, allowed: Iterable[Any]) -> set[str]:
        """The functions that an `allowed_tools` list names, directly or by their namespace."""
        names, namespaces = set(), set()
        for entry in allowed:
            match entry:
                case {"type": "namespace", "name": str(namespace)}:
                    namespaces.add(namespace)
                case {"type": "function" | "custom", "name": str()}:
                    names.add(self._chosen_name(entry))
        if unknown := names - self.tools.keys():
            raise InvalidRequest(
                f"tool_choice allows {quoted(min(unknown))}, which is not listed in tools."
            )
        return names | {name for name, tool in self.tools.items() if tool.namespace in namespaces}


def function_name(named: dict[str, Any]) -> str:
    """The function name that the model sees for a tool: its `namespace`, if any, and its `name`."""
    namespace, name = named.get("namespace"), named["name"]
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else str(name)


def custom_input(arguments: str) -> str:
    """A custom tool's text, from the arguments with which the model called its function."""
    try:
        text = orjson.loads(arguments).get("input")
    except orjson.JSONDecodeError:
        text = None
    # Arguments with no `input` text go to the tool unchanged, so it can tell the model its mistake.
    return text if isinstance(text, str) else arguments


def _description(tool: dict[str, Any], where: str) -> str:
    description = tool.get("description") or ""
    if not isinstance(description, str):
        raise InvalidRequest(f"{where}.description must be a string.")
    return description
