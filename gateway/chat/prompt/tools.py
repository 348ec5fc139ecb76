"""Showing a tool as it is, also to a chat template that reads only some of its JSON schema.

Most templates print a tool as JSON, and get it unchanged. Others, such as gpt-oss's and Gemma 4's,
write a signature from the few keywords that they know. They get a schema with only those keywords
and with its references followed, and the rest of it is added to the tool's description as JSON.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from gateway.chat.prompt.flat_schemas import flattened
from gateway.chat.prompt.sandbox import RenderingBudget
from gateway.chat.request import Tool, function_tool
from gateway.grammar.references import SchemaDocument
from gateway.grammar.schemas import Schema

Path = tuple[str, ...]  # The keywords "properties" and "items" that lead to a nested schema.

REST = "Its arguments also follow this JSON Schema: "
NO_PARAMETERS = {"type": "object", "properties": {}}
EMPTY_FIELDS = {"description": "", "parameters": NO_PARAMETERS}
# The keywords that say nothing about a value, or that following references has made needless.
SILENT = {"title", "$schema", "$id", "$anchor", "$comment", "$defs", "definitions"}
REFERENCE = re.compile(r'"\$ref": "#/(\$defs|definitions)/([^"/]+)')
# References can multiply a schema's size. Past these limits, a nested schema is shown as JSON.
MAX_DEPTH, MAX_CHARACTERS = 4, 1_000_000
# A made-up field's name. It is long because gpt-oss's template drops the long types of items.
FIELD = "probe_field_" * 5
# Two made-up values of each JSON type, to test whether a template renders them differently.
VALUES: dict[str, list[Any]] = {
    "string": ["one", "two"],
    "integer": [1, 2],
    "number": [1.5, 2.5],
    "boolean": [True, False],
    "array": [[1], [2]],
    "object": [{"key": 1}, {"key": 2}],
}
# The keywords that templates are tested for.
KEYWORDS = ("type", "description", "enum", "default", "nullable", "required")
# The names of fields that a template may take for keywords, as Gemma 4's does.
RISKY_NAMES = {*KEYWORDS, "properties", "items", "title"}


class ToolForm:
    """The form in which one chat template takes tools.

    What it shows of each kind of nested schema is found when first needed, and then remembered.
    """

    def __init__(self, render: Callable[[list[Tool]], str]) -> None:
        """`render` gives a short chat's prompt with these tools, or "" if the template raises."""
        self._render = render
        self._needs_all_fields = not render([function_tool("probe", None, None, strict=False)])
        self._prints_json = all(
            self._tells_apart((), *({"properties": {FIELD: {keyword: v}}} for v in VALUES["array"]))
            for keyword in ("anyOf", "probe_keyword")
        ) and self._tells_apart((), *({"$defs": {FIELD: {"const": v}}} for v in VALUES["string"]))
        self.keywords_shown = cache(self._find_keywords_shown)
        self.is_name_shown = cache(self._find_if_name_shown)

    def fit(self, tools: Sequence[Any], budget: RenderingBudget, *, checks_each: bool) -> list[Any]:
        """The tools to give the template.

        With `checks_each`, a tool on which the template raises has its whole schema as JSON.
        """
        splitter, fitted = _Splitter(self, budget, MAX_CHARACTERS), []
        for given in tools:
            tool = given
            match given:
                case {"function": dict(function)}:
                    shown = function if self._prints_json else splitter.fit(function)
                    tool = given | {"function": _filled(shown) if self._needs_all_fields else shown}
                    if checks_each and not self._render([tool]):
                        as_json = _Splitter(self, budget, 0).fit(function)
                        tool = given | {"function": _filled(as_json)}
            budget.check()
            fitted.append(tool)
        return fitted

    def _find_keywords_shown(self, path: Path, kind: str, keywords: tuple[str, ...]) -> list[str]:
        """Which of these `KEYWORDS` the template shows, in a schema of this type that has them all.

        A keyword is shown if changing its value changes the prompt.
        """
        one, two = VALUES.get(kind, VALUES["string"])
        other = "number" if kind == "boolean" else "boolean"
        values: dict[str, Sequence[Any]] = {
            "type": (["string", "array"], ["string", other]) if kind == "union" else (kind, other),
            "description": VALUES["string"],
            "enum": ([one], [two]),
            "default": (one, two),
            "nullable": VALUES["boolean"],
            "required": ([FIELD], []),
        }
        base = {keyword: values[keyword][0] for keyword in keywords}
        if kind == "object":
            base["properties"] = {FIELD: {"type": "string"}}
        return [k for k in keywords if self._tells_apart(path, base, base | {k: values[k][1]})]

    def _find_if_name_shown(self, path: Path, name: str) -> bool:
        others = {f"{FIELD}2": {"type": "string"}}
        with_name = others | {name: {"type": "string"}}
        return self._tells_apart(path, {"properties": others}, {"properties": with_name})

    def _tells_apart(self, path: Path, *schemas: Schema) -> bool:
        prompts = set()
        for schema in schemas:
            schema = {"type": "object"} | schema if "properties" in schema else schema
            for keyword in reversed(path):
                is_item = keyword == "items"
                nested = schema if is_item else {FIELD: schema}
                schema = {"type": "array" if is_item else "object", keyword: nested}
            prompts.add(self._render([function_tool("probe", "A tool.", schema, strict=False)]))
        return len(prompts) == len(schemas) and "" not in prompts


class _Splitter:
    """Splits the schemas of one request's tools into what a template shows, and the rest."""

    def __init__(self, form: ToolForm, budget: RenderingBudget, most_characters: int) -> None:
        self._form, self._budget, self._characters_left = form, budget, most_characters

    def fit(self, function: dict[str, Any]) -> dict[str, Any]:
        if not (parameters := function.get("parameters")) or not isinstance(parameters, dict):
            return function
        self._document = SchemaDocument(parameters)
        shown, rest = self._split(self._document.root, (), set())
        function = function | {"parameters": NO_PARAMETERS | shown}
        if not rest:
            return function
        rest |= _definitions_used(rest, parameters)
        note = REST + json.dumps(rest, ensure_ascii=False)
        return function | {"description": f"{function.get('description') or ''} {note}".lstrip()}

    def _split(self, given: Any, path: Path, outer: set[int]) -> tuple[Schema, Any]:
        """`outer` has the `id` of each schema around this one, so that a recursive one ends."""
        self._budget.check()
        is_over_limit = self._characters_left <= 0 or len(path) > MAX_DEPTH
        if is_over_limit or not isinstance(given, dict):
            return {}, given
        if id(given) in outer:
            return {"type": flattened(given, self._document).get("type", "object")}, given
        outer = outer | {id(given)}
        rest = {
            key: value
            for key, value in flattened(given, self._document).items()
            if key not in SILENT
        }
        self._characters_left -= len(repr(rest))
        if rest.get("additionalProperties") is False:  # A signature implies this.
            del rest["additionalProperties"]
        kind = rest.get("type")
        kind = kind if isinstance(kind, str) and kind in VALUES else "union"
        present = tuple(keyword for keyword in KEYWORDS if keyword in rest)
        shown: Schema = {key: rest[key] for key in ("type", "required") if key in rest}
        shown |= {key: rest.pop(key) for key in self._form.keywords_shown(path, kind, present)}
        if rest.get("nullable") is True and isinstance(types := shown.get("type"), str | list):
            del rest["nullable"]  # It is OpenAPI's keyword, and not JSON Schema's.
            rest["type"] = [*([types] if isinstance(types, str) else types), "null"]
        for implied in ("type", "required"):
            if (implied == "type" and not path) or rest.get(implied) == []:
                rest.pop(implied, None)
        if isinstance(rest.get("properties"), dict):
            fields = rest.pop("properties")
            shown["properties"], unshown = self._split_fields(fields, path, outer)
            rest |= {"properties": unshown} if unshown else {}
        if isinstance(rest.get("items"), dict):
            shown["items"], unshown = self._split(rest.pop("items"), (*path, "items"), outer)
            rest |= {"items": unshown} if unshown else {}
        return shown, rest

    def _split_fields(self, fields: Schema, path: Path, outer: set[int]) -> tuple[Schema, Schema]:
        shown, rest = {}, {}
        for name, schema in fields.items():
            if not self._form.is_name_shown(path, name if name in RISKY_NAMES else FIELD):
                rest[name] = schema
                continue
            shown[name], unshown = self._split(schema, (*path, "properties"), outer)
            if unshown:
                rest[name] = unshown
        return shown, rest


def _filled(function: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in function.items() if value not in (None, {})}
    return given | {key: value for key, value in EMPTY_FIELDS.items() if key not in given}


def _definitions_used(schema: Schema, whole: Schema) -> Schema:
    """The `$defs` and `definitions` of `whole` that a part of it refers to, directly or not."""
    used: Schema = {}
    waiting = [schema]
    while waiting:
        for section, name in REFERENCE.findall(json.dumps(waiting.pop(), ensure_ascii=False)):
            known = whole.get(section)
            if isinstance(known, dict) and name in known and name not in used.get(section, ()):
                used.setdefault(section, {})[name] = known[name]
                waiting.append(known[name])
    return used
