"""Reading the request fields that ask for structured output, as a `Grammar`."""

from typing import Any

from gateway.errors import InvalidRequest, quoted
from gateway.request import Grammar

TYPES = ["json", "json_schema", "regex", "choice", "ebnf"]
# The keys of vLLM's `structured_outputs`, which are also its `guided_*` fields, with their types.
VLLM_TYPES = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "ebnf"}
# The keys of `structured_outputs` that only choose how vLLM enforces a grammar, and are ignored.
BACKEND_OPTIONS = ("backend", "disable_fallback")
EXPECTED_VALUES = {"regex": "a pattern", "ebnf": "a GBNF text", "choice": "a list of strings"}


def read_grammar(kind: Any, value: Any, field_name: str) -> Grammar:
    """Read the value of a structured-output field as a grammar. `kind` must be in `TYPES`."""
    match kind, value:
        case "json", None:
            return Grammar("json", field_name=field_name)
        case "json" | "json_schema", {"schema": dict() | str() as schema}:
            return read_grammar(kind, schema, field_name)
        case "json" | "json_schema", dict() | True:
            return Grammar.of_schema({} if value is True else value, field_name)
        case "json" | "json_schema", str():
            return Grammar("json_schema", value, field_name)
        case "regex" | "ebnf", str() if value:
            return Grammar(kind, value, field_name)
        case "choice", [_, *_] if set(map(type, value)) == {str}:
            return Grammar.of_choices(value, field_name)
    if kind not in TYPES:
        raise InvalidRequest(f"The type of {field_name} must be one of {', '.join(TYPES)}.")
    expected = EXPECTED_VALUES.get(kind, "a JSON schema")
    raise InvalidRequest(f"{field_name} needs {expected} as its value.")


def read_structured_outputs(options: dict[str, Any], field_name: str) -> Grammar | None:
    """The grammar in vLLM's `structured_outputs` object, where the key names the type."""
    keys = {key for key, value in options.items() if value not in (None, False)}
    if others := keys - {*VLLM_TYPES, "json_object", *BACKEND_OPTIONS}:
        raise InvalidRequest(
            f"{field_name} does not support {quoted(min(others))}. It takes one of "
            f"{', '.join(VLLM_TYPES)} or json_object."
        )
    grammars = [
        read_grammar(kind, options[key], f"{field_name}.{key}")
        for key, kind in VLLM_TYPES.items()
        if options.get(key) is not None
    ]
    if options.get("json_object"):
        grammars.append(Grammar("json", field_name=f"{field_name}.json_object"))
    return at_most_one(*grammars)


def at_most_one(*grammars: Grammar | None) -> Grammar | None:
    """The one grammar that a request's fields ask for, if any. Raises if two of them differ."""
    different = list(dict.fromkeys(filter(None, grammars)))
    if len(different) > 1:
        first, second, *_ = different
        raise InvalidRequest(
            f"{first.field_name} and {second.field_name} ask for different structured output. "
            "Give one."
        )
    return different[0] if different else None
