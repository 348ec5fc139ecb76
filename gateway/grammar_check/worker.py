"""Whether a grammar can be used, and whether a text fits one. `grammar_checker` runs this as a process."""

import json
import signal
import sys
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any, NoReturn

import jsonschema_rs
from llguidance import LLMatcher, LLTokenizer

from gateway.guides import schemas
from gateway.guides.compiling import GuideError, ascii_classes, check, compile_matcher
from gateway.request import Grammar

BYTES = LLTokenizer("byte")  # A token for each byte: a verdict needs no model's tokenizer.


def grammar_error(grammar: Grammar) -> str | None:
    try:
        compile_matcher(grammar, BYTES)
    except GuideError as error:
        return str(error)
    return None


def output_error(grammar: Grammar, text: str) -> str | None:
    """Raises if it cannot tell. The backend's guide is not ours, so any doubt favours the text."""
    if grammar.kind in ("json", "json_schema"):
        return _json_fault(grammar, text)
    readings = [grammar]
    if grammar.kind == "regex":  # To xgrammar, a dot takes a newline, and \W takes é.
        readings.append(Grammar("regex", "(?s)" + ascii_classes(grammar.text)))
    data = list(text.encode())
    for reading in readings:
        matcher = _matcher(reading).deep_copy()
        taken = matcher.try_consume_tokens(data)
        check(matcher)
        if taken == len(data) and matcher.is_accepting():
            return None
    return "it is incomplete" if taken == len(data) else f"it leaves the grammar at byte {taken}"


def _json_fault(grammar: Grammar, text: str) -> str | None:
    # Not by the guide, which would reject reordered keys, other spacing and some escapes.
    try:
        value = json.loads(text, parse_float=Decimal, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        return f"it is not JSON ({error})"
    if grammar.kind == "json_schema":
        for fault in _validator(grammar.text).iter_errors(value):
            return f"at /{'/'.join(map(str, fault.instance_path))}, {fault.message}"[:300]
    return None


def _refuse_constant(name: str) -> NoReturn:
    raise json.JSONDecodeError(f"{name} is no number", name, 0)


@lru_cache(32)
def _matcher(grammar: Grammar) -> LLMatcher:
    return compile_matcher(grammar, BYTES, exact=True)


@lru_cache(32)
def _validator(schema: str) -> Any:
    # Many schemas are written to an older draft, and do not say so.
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
                pattern_options=jsonschema_rs.RegexOptions(),  # Linear time.
            )
    raise ValueError("the schema fits no draft")


def main() -> None:
    """A line in is a question, and a line out its answer. Out of time, the process just dies."""
    for line in sys.stdin:
        cpu_seconds, kind, source, text = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        grammar = Grammar(kind, source)
        try:
            answer = {
                "fault": grammar_error(grammar) if text is None else output_error(grammar, text)
            }
        except (ValueError, RecursionError, jsonschema_rs.ReferencingError):
            answer = {}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
