"""Checking grammars and structured output, in subprocesses.

llguidance can take minutes on one grammar and overflow its stack on another, and a thread can be
protected from neither. The subprocesses start on first use, so they cost nothing until then.
"""

import logging
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from gateway.grammar.lane import Answer, Lane
from gateway.request import Grammar, GrammarEngine

log = logging.getLogger(__name__)

CPU_SECONDS = 1.0
QUICK_CPU_SECONDS = 0.05
TOO_COMPLEX = f"it is too complex to check in {CPU_SECONDS:g} s; simplify it"


class Prepared(NamedTuple):
    """The text to send to the backend for a grammar, or else the reason that it is refused."""

    text: str = ""
    error: str | None = None


class GrammarChecker:
    """Runs grammar checks, first with a short CPU limit.

    A check that exceeds it is run again in another subprocess, where it holds up no quick one.
    """

    def __init__(self) -> None:
        # Outputs are checked in their own subprocess, so no stream's end waits for new grammars.
        self._grammars, self._outputs = Lane(QUICK_CPU_SECONDS), Lane(QUICK_CPU_SECONDS)
        self._slow = Lane(CPU_SECONDS)

    async def prepare(self, grammar: Grammar, engine: GrammarEngine) -> Prepared:
        """Rewrite a grammar for a backend, and compile it."""
        key = grammar.kind, grammar.text, engine
        answer = await self._ask(self._grammars, grammar, key, engine=engine)
        return Prepared(**answer or {"error": TOO_COMPLEX})

    async def output_error(self, grammar: Grammar, text: str) -> str | None:
        """Why a finished output does not fit its grammar, or None if it does."""
        answer: Answer = {}
        with suppress(OSError, RuntimeError):  # A stream must end even if the subprocess fails.
            answer = await self._ask(self._outputs, grammar, None, output=text)
        # The backend may enforce only part of a JSON schema, so refuse output that went unchecked.
        if not answer and grammar.kind == "json_schema":
            return TOO_COMPLEX if answer is None else "the validator could not check it"
        if not answer:
            log.warning("Could not check an output against its grammar, so it was accepted.")
        return answer["error"] if answer else None

    def close(self) -> None:
        for lane in (self._grammars, self._outputs, self._slow):
            lane.close()

    async def _ask(
        self, quick: Lane, grammar: Grammar, cache_key: Hashable, **question: Any
    ) -> Answer:
        question |= {"kind": grammar.kind, "text": grammar.text}
        answer = await quick.ask(question, cache_key)
        return await self._slow.ask(question, cache_key) if answer is None else answer
