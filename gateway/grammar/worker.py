"""The subprocess of a `Lane`, which prepares grammars and validates outputs."""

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


def answer_until_killed(pipe: Connection, parents_end: Connection, cpu_seconds: float) -> None:
    """Answer the parent's questions. One that exceeds its CPU time kills this with SIGPROF."""
    parents_end.close()  # So that the parent's death ends the input.
    with suppress(EOFError, ConnectionError):
        while True:
            question = pipe.recv()
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            result = answer(question)
            signal.setitimer(signal.ITIMER_PROF, 0)
            pipe.send(result)


def main() -> None:
    """Answer each JSON line on standard input with one on standard output.

    A forked child does the work. When a check kills it, a new fork takes milliseconds, where a new
    interpreter would take half a second.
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
