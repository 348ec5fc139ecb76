"""The subprocess of `GrammarChecker`, which compiles grammars and validates outputs."""

import json
import signal
import sys
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

import jsonschema_rs
from llguidance import LLMatcher, LLTokenizer

from gateway import strict_json
from gateway.guides import schemas
from gateway.guides.compiling import GuideError, ascii_classes, check, compile_matcher
from gateway.request import Grammar

# A vocabulary of single bytes, so that checks need no model's tokenizer.
BYTES = LLTokenizer("byte")


def grammar_error(grammar: Grammar) -> str | None:
    """Why a grammar does not compile, or None if it does."""
    try:
        compile_matcher(grammar, BYTES)
    except GuideError as error:
        return str(error)
    return None


def output_error(grammar: Grammar, text: str) -> str | None:
    """Why `text` does not fit a grammar, or None if it does. Raises if that cannot be decided.

    The backend's grammar engine differs from llguidance in details, so the text passes if it fits
    either reading of the grammar.
    """
    if grammar.kind in ("json", "json_schema"):
        return _json_error(grammar, text)
    readings = [grammar]
    if grammar.kind == "regex":  # In xgrammar, `.` also matches a newline, and \W also matches é.
        readings.append(Grammar("regex", "(?s)" + ascii_classes(grammar.text)))
    data = list(text.encode())
    for reading in readings:
        matcher = _matcher(reading).deep_copy()
        taken = matcher.try_consume_tokens(data)
        check(matcher)
        if taken == len(data) and matcher.is_accepting():
            return None
    return "it is incomplete" if taken == len(data) else f"it leaves the grammar at byte {taken}"


def _json_error(grammar: Grammar, text: str) -> str | None:
    # JSON is checked by a schema validator. llguidance would reject valid JSON that has reordered
    # keys, other spacing or some escapes.
    try:
        value = strict_json.decoder(parse_float=Decimal).decode(text)
    except json.JSONDecodeError as error:
        return f"it is not JSON ({error})"
    if grammar.kind == "json_schema":
        for violation in _validator(grammar.text).iter_errors(value):
            return f"at /{'/'.join(map(str, violation.instance_path))}, {violation.message}"[:300]
    return None


@lru_cache(32)
def _matcher(grammar: Grammar) -> LLMatcher:
    return compile_matcher(grammar, BYTES, exact=True)


@lru_cache(32)
def _validator(schema: str) -> Any:
    # Try older drafts too, since many schemas use one without declaring it in $schema.
    for make in (
        jsonschema_rs.validator_for,
        jsonschema_rs.Draft7Validator,
        jsonschema_rs.Draft4Validator,
    ):
        with suppress(jsonschema_rs.ValidationError):
            return make(
                schemas.for_validator(json.loads(schema, parse_float=Decimal)),
                validate_formats=False,
                offline=True,
                pattern_options=jsonschema_rs.RegexOptions(),  # The linear-time regex engine.
            )
    raise ValueError("the schema is not valid under any draft of JSON Schema")


def main() -> None:
    """Answer each JSON line on standard input with one on standard output.

    A check that exceeds its CPU time kills this process with SIGPROF, which the parent detects.
    """
    for line in sys.stdin:
        cpu_seconds, kind, source, text = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        grammar = Grammar(kind, source)
        try:
            answer = {
                "error": grammar_error(grammar) if text is None else output_error(grammar, text)
            }
        except (ValueError, RecursionError, jsonschema_rs.ReferencingError):
            answer = {}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
