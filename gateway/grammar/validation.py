"""Checking that a finished output fits the grammar that was asked for."""

import json
import math
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

import jsonschema_rs
from llguidance import LLMatcher, LLTokenizer

from gateway import strict_json
from gateway.errors import first_line
from gateway.grammar.compiling import GuideError, ascii_classes, check, compile_matcher
from gateway.grammar.rewrite.regex import HYPHENS, respelled
from gateway.grammar.schemas import Schema, transform
from gateway.request import Grammar

# An llguidance vocabulary of single bytes, so that checking a grammar needs no model's tokenizer.
BYTES = LLTokenizer("byte")
# Schema keywords that constrain nothing. Validation drops them, as their values are often mistyped.
ANNOTATIONS = {"title", "description", "examples", "$comment", "deprecated", "format"}


def _number(text: str) -> Decimal:
    """A JSON number as a decimal, so that 19.99 is a multiple of 0.01.

    The number is first rounded to a double, because old xgrammar writes 0.1 as 0.10000000000000001.
    """
    return Decimal(repr(rounded) if math.isfinite(rounded := float(text)) else text)


JSON = strict_json.decoder(parse_float=_number)


def output_error(grammar: Grammar, text: str) -> str | None:
    """Why an output does not fit its grammar, or None if it fits. Raises if the check fails."""
    if grammar.kind in ("json", "json_schema"):
        return _json_error(grammar, text)
    readings = [grammar]
    # A regex's output may also fit xgrammar's reading, where `.` matches a newline and \W an é.
    if grammar.kind == "regex":
        readings.append(Grammar("regex", "(?s)" + ascii_classes(grammar.text)))
    data = list(text.encode())
    for reading in readings:
        matcher = _matcher(reading).deep_copy()
        taken = matcher.try_consume_tokens(data)
        check(matcher)
        if taken == len(data) and matcher.is_accepting():
            return None
    return "it is incomplete" if taken == len(data) else f"it leaves the grammar at byte {taken}"


@lru_cache(32)
def schema_validator(text: str) -> Any:
    """A JSON Schema validator that ignores `format`. Raises `GuideError` for an invalid schema."""
    schema = transform(JSON.decode(text), _tidied)
    options: Any = {"validate_formats": False, "offline": True}
    try:
        with suppress(jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError):
            return jsonschema_rs.validator_for(schema, **options)
        # Many schemas are written to draft 7 without declaring it in $schema.
        return jsonschema_rs.Draft7Validator(schema, **options)
    except jsonschema_rs.ValidationError as error:
        raise GuideError(f"the schema is not valid: {_described(error)}") from error
    except jsonschema_rs.ReferencingError as error:
        raise GuideError(f"the schema is not valid: {first_line(error)}") from error


def _json_error(grammar: Grammar, text: str) -> str | None:
    # JSON output is checked by a schema validator, because llguidance would reject valid JSON that
    # has reordered keys, other spacing or some escapes.
    try:
        value = JSON.decode(text)
    except json.JSONDecodeError as error:
        return f"it is not JSON ({error})"
    if grammar.kind == "json_schema":
        for violation in schema_validator(grammar.text).iter_errors(value):
            return _described(violation)
    return None


def _described(error: jsonschema_rs.ValidationError) -> str:
    return f"at /{'/'.join(map(str, error.instance_path))}, {error.message}"[:300]


def _tidied(schema: Schema) -> Schema:
    """Mend a subschema's sloppy or outdated spellings, which the schema validator would refuse."""

    def constrains(keyword: str, value: Any) -> bool:
        is_draft_3_flag = keyword == "required" and isinstance(value, bool)
        is_absent = value is None and keyword != "const"
        return not (keyword in ANNOTATIONS or is_draft_3_flag or is_absent)

    tidy = {keyword: value for keyword, value in schema.items() if constrains(keyword, value)}
    if isinstance(pattern := tidy.get("pattern"), str):
        tidy["pattern"] = respelled(pattern, HYPHENS)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        # In JSON Schema draft 4, `exclusiveMinimum` is a boolean that makes `minimum` exclusive.
        if isinstance(tidy.get(exclusive), bool) and tidy.pop(exclusive) and bound in tidy:
            tidy[exclusive] = tidy.pop(bound)
    return tidy


@lru_cache(32)
def _matcher(grammar: Grammar) -> LLMatcher:
    return compile_matcher(grammar, BYTES, exact=True)
