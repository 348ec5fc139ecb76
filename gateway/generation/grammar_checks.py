"""The two checks of structured output: of a grammar before it is sent, and of the output after."""

from dataclasses import replace

from gateway.errors import GuideViolation, InvalidRequest
from gateway.grammar.checker import GrammarChecker
from gateway.model.model import Model
from gateway.request import Grammar, GrammarEngine


async def safe_grammar(grammar: Grammar, model: Model, checker: GrammarChecker) -> Grammar:
    """A grammar rewritten so that it cannot harm the backend. Raises if that is impossible."""
    dialects = [dialect for dialect in model.fleet.dialects if "grammar" in dialect.abilities]
    engine = max((dialect.grammar_engine for dialect in dialects), default=max(GrammarEngine))
    text, error = await checker.prepare(grammar, engine)
    if error:
        raise InvalidRequest(f"{grammar.field_name} cannot be enforced: {error}.")
    original = grammar if grammar.kind == "json_schema" else None
    return replace(grammar, text=text, safe_for=engine, original=original)


async def violation_in(
    text: str, grammar: Grammar, model: Model, checker: GrammarChecker
) -> GuideViolation | None:
    """The error for a finished output that does not fit the grammar that the caller asked for."""
    if error := await checker.output_error(grammar.original or grammar, text):
        model.metrics.guide_violations.inc()
        return GuideViolation(f"The output does not fit {grammar.field_name}: {error}.")
    return None
