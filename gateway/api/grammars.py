"""A caller's grammar, in the form that backends take."""

import json
from typing import Any

from gateway.errors import InvalidRequest
from gateway.request import Grammar

MAX_GRAMMAR_BYTES = 256 * 1024
TYPES = ["json", "json_schema", "regex", "choice", "ebnf"]


def read_grammar(kind: Any, value: Any) -> Grammar:
    grammar = _grammar(kind, value)
    if len(grammar.text.encode()) > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(f"The grammar is over the limit of {MAX_GRAMMAR_BYTES // 1024} KiB.")
    return grammar


def _grammar(kind: Any, value: Any) -> Grammar:
    match kind, value:
        case "json", None:
            return Grammar("json")
        case "json" | "json_schema", {"schema": dict() | str() as schema}:
            return _grammar(kind, schema)
        case "json" | "json_schema", dict() | True:
            # Key order is kept, since it is the order in which the model writes them.
            text = json.dumps(
                {} if value is True else value, ensure_ascii=False, separators=(",", ":")
            )
            return Grammar("json_schema", text)
        case "json" | "json_schema", str():
            return Grammar("json_schema", value)
        case "regex" | "ebnf", str() if value:
            return Grammar(kind, value)
        case "choice", [_, *_] if set(map(type, value)) == {str}:
            return Grammar.of_choices(value)
    if kind not in TYPES:
        raise InvalidRequest(f"A grammar's type must be one of {', '.join(TYPES)}.")
    needs = {"regex": "a pattern", "ebnf": "a GBNF text", "choice": "a list of strings"}
    raise InvalidRequest(f"A {kind} grammar needs {needs.get(kind, 'a schema')} as its value.")
