"""The Responses API's tools, as the plain functions that a chat template can list."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from gateway.api.common import custom_tools
from gateway.api.common.params.fields import MAX_TOOLS
from gateway.chat.request import NamedTool, Tool, ToolChoice, function_tool
from gateway.errors import InvalidRequest, quoted

# The longest name of a tool or namespace. A namespace's name is repeated for each of its tools.
MAX_NAME_LENGTH = 256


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
        self._withdrawn: set[str] = set()  # The tools that a configuration_update has removed.

    def add(self, tools: Any, where: str, namespace: str | None = None, preface: str = "") -> None:
        """Validate and add a list of tools. `preface` goes before the first one's description."""
        if not isinstance(tools, list):
            raise InvalidRequest(f"{where} must be a list of tools.")
        for position, tool in enumerate(tools):
            place = f"{where}[{position}]"
            match tool:
                case {"name": str(name)} if len(name) > MAX_NAME_LENGTH:
                    raise InvalidRequest(f"{place}.name has over {MAX_NAME_LENGTH} characters.")
                case {"reference": reference}:
                    self._withdrawn -= self._names_among([reference], place)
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

    def update(self, changes: Any, where: str) -> None:
        """Apply the `tools` of a configuration_update item."""
        removed = changes.get("remove") or [] if isinstance(changes, dict) else None
        if not isinstance(removed, list):
            raise InvalidRequest(f"{where} must have lists of tools as add, remove or replace.")
        self._withdrawn |= self._names_among(removed, f"{where}.remove")
        if changes.get("replace") is not None:
            self._withdrawn |= self.tools.keys()
        for field in ("replace", "add"):
            self.add(changes.get(field) or [], f"{where}.{field}")

    def offer(self, choice: Any) -> tuple[list[Tool], ToolChoice]:
        """Parse a request's `tool_choice`, and return the functions to show the model with it."""
        functions = {n: tool.function for n, tool in self.tools.items() if n not in self._withdrawn}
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
                    names = self._names_among(allowed, "tool_choice")
                    return [tool for name, tool in functions.items() if name in names], mode
        raise InvalidRequest(
            'tool_choice must be "none", "auto", "required", {"type": "function", "name": …}, or '
            "have the type custom or allowed_tools. A hosted tool cannot be chosen."
        )

    def _add_one(
        self, tool: dict[str, Any], where: str, namespace: str | None, preface: str
    ) -> None:
        is_custom, descriptions = tool["type"] == "custom", [preface, _description(tool, where)]
        schema = custom_tools.SCHEMA if is_custom else tool.get("parameters")
        if not isinstance(schema, dict | None):
            raise InvalidRequest(f"{where}.parameters must be a JSON schema.")
        descriptions.append(custom_tools.describe_format(tool.get("format")))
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
        self._withdrawn.discard(name)
        if len(self.tools) > MAX_TOOLS:
            raise InvalidRequest(f"{where} is over the limit of {MAX_TOOLS} tools in a request.")

    def _chosen_name(self, choice: dict[str, Any]) -> str:
        """The function that `tool_choice` names, which needs a namespace only if ambiguous."""
        if (name := function_name(choice)) in self.tools:
            return name
        fitting = [shown for shown, tool in self.tools.items() if tool.name == name]
        return fitting[0] if len(fitting) == 1 else name

    def _names_among(self, references: Iterable[Any], where: str) -> set[str]:
        """The functions that a list of references names, directly or by their namespace."""
        names, namespaces = set(), set()
        for entry in references:
            match entry:
                case {"type": "namespace", "name": str(namespace)}:
                    namespaces.add(namespace)
                case {"type": "function" | "custom", "name": str()}:
                    names.add(self._chosen_name(entry))
        if unknown := names - self.tools.keys():
            raise InvalidRequest(
                f"{where} names {quoted(min(unknown))}, which is not listed in tools."
            )
        return names | {name for name, tool in self.tools.items() if tool.namespace in namespaces}


def function_name(named: dict[str, Any]) -> str:
    """The function name that the model sees for a tool: its `namespace`, if any, and its `name`."""
    namespace, name = named.get("namespace"), named["name"]
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else str(name)


def _description(tool: dict[str, Any], where: str) -> str:
    description = tool.get("description") or ""
    if not isinstance(description, str):
        raise InvalidRequest(f"{where}.description must be a string.")
    return description
