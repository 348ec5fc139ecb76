"""The subprocess of `GrammarChecker`, which prepares grammars and validates outputs."""

import json
import signal
import sys
from dataclasses import replace
from typing import Any

from gateway.grammar_check.rewrite.grammar import safe_text
from gateway.grammar_check.validation import BYTES, output_error, schema_validator
from gateway.guides.compiling import GuideError, compile_matcher
from gateway.request import Grammar, GrammarEngine


def prepare(grammar: Grammar, engine: GrammarEngine) -> str:
    """The text to send to a backend, once it has compiled here. Raises `GuideError` otherwise."""
    text = safe_text(grammar, engine)
    compile_matcher(replace(grammar, text=text), BYTES)
    if grammar.kind == "json_schema":
        schema_validator(grammar.text)  # It must be able to enforce what was left out.
    return text


def answer(question: dict[str, Any]) -> dict[str, str | None]:
    """The answer to one of `GrammarChecker`'s questions. It is empty if there is none."""
    grammar = Grammar(question["kind"], question["text"])
    try:
        if "output" in question:
            return {"error": output_error(grammar, question["output"])}
        try:
            return {"text": prepare(grammar, GrammarEngine(question["engine"]))}
        except GuideError as error:
            return {"error": str(error)}
    except (ValueError, RecursionError):
        return {}


def main() -> None:
    """Answer each JSON line on standard input with one on standard output.

    A check that exceeds its CPU time kills this process with SIGPROF, which the parent detects.
    """
    for line in sys.stdin:
        question = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, question["cpu_seconds"])
        result = answer(question)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
