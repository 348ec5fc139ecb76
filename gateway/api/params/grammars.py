"""A caller's grammar, in the form that backends take."""

import json
from typing import Any

from gateway.api.params.fields import quoted
from gateway.errors import InvalidRequest
from gateway.request import Grammar

MAX_GRAMMAR_BYTES = 256 * 1024
TYPES = ["json", "json_schema", "regex", "choice", "ebnf"]
VLLM_KINDS = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "ebnf"}


def read_grammar(kind: Any, value: Any) -> Grammar:
    grammar = _grammar(kind, value)
    if len(grammar.text.encode()) > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(f"The grammar is over the limit of {MAX_GRAMMAR_BYTES // 1024} KiB.")
    return grammar


def read_structured_outputs(asked: dict[str, Any]) -> Grammar | None:
    """vLLM's form: one of its keys names the kind."""
    named = {key for key, value in asked.items() if value not in (None, False)}
    if named and not named & {*VLLM_KINDS, "json_object"}:
        raise InvalidRequest(
            f"structured_outputs needs one of {', '.join(VLLM_KINDS)} or json_object, "
            f"not {quoted(min(named))}."
        )
    given = {
        read_grammar(kind, asked[key])
        for key, kind in VLLM_KINDS.items()
        if asked.get(key) is not None
    }
    return only(*given, Grammar("json") if asked.get("json_object") else None)


def only(*grammars: Grammar | None) -> Grammar | None:
    if len(given := set(filter(None, grammars))) > 1:
        raise InvalidRequest("The request has more than one grammar. Give one.")
    return given.pop() if given else None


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
