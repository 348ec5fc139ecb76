"""The subprocess that rewrites grammars and validates outputs, with a CPU time limit on each."""

import json
import multiprocessing
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from gateway.grammar.compiling import GuideError, compile_matcher
from gateway.grammar.rewrite.grammar import safe_text
from gateway.grammar.validation import BYTES, output_error, schema_validator
from gateway.request import Grammar, GrammarEngine


def prepare(grammar: Grammar, engine: GrammarEngine) -> str:
    """Rewrite a grammar for a backend, and test-compile the result. Raises `GuideError`."""
    text = safe_text(grammar, engine)
    compile_matcher(replace(grammar, text=text), BYTES)
    if grammar.kind == "json_schema":
        # The schema must also suit the validator, which enforces the keywords that were left out.
        schema_validator(grammar.text)
    return text


def answer(question: dict[str, Any]) -> dict[str, str | None]:
    """Run one grammar or output check for `GrammarChecker`. Returns {} if it cannot be decided."""
    grammar = Grammar(question["kind"], question["text"])
    with suppress(ValueError, RecursionError):
        if "output" in question:
            return {"error": output_error(grammar, question["output"])}
        try:
            return {"text": prepare(grammar, GrammarEngine(question["engine"]))}
        except GuideError as error:
            return {"error": str(error)}
    return {}


def answer_until_killed(pipe: Connection, parents_end: Connection, cpu_seconds: float) -> None:
    """Run the checks sent through `pipe`. SIGPROF kills this process if one takes too much CPU."""
    parents_end.close()  # Close the inherited end of the pipe, so that the parent's death is EOF.
    with suppress(EOFError, ConnectionError):
        while True:
            question = pipe.recv()
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            result = answer(question)
            signal.setitimer(signal.ITIMER_PROF, 0)
            pipe.send(result)


def main() -> None:
    """Read grammar checks as JSON lines on standard input, and write each result as a JSON line.

    A forked child does the work. When a check kills the child, a new fork takes milliseconds, where
    a new interpreter would take half a second.
    """
    fork, child = multiprocessing.get_context("fork"), None
    for line in sys.stdin:
        if not (child and child.is_alive()):
            pipe, childs_end = fork.Pipe()
            arguments = childs_end, pipe, float(sys.argv[1])
            child = fork.Process(target=answer_until_killed, args=arguments, daemon=True)
            child.start()
            childs_end.close()
        try:
            pipe.send(json.loads(line))
            result = pipe.recv()
        except (EOFError, ConnectionError):
            child.join()
            result = {"exit_status": child.exitcode}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
