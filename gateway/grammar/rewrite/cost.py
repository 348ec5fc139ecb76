"""Estimating how long xgrammar takes to compile a grammar, during which TensorRT-LLM stalls.

xgrammar precomputes a token mask for each position in a grammar. The unit of cost is one literal
character. docs/guides.md gives the compile times behind these numbers.
"""

from collections.abc import Collection
from typing import NamedTuple

from gateway.grammar.compiling import GuideError
from gateway.grammar.rewrite.expressions import (
    Characters,
    Expression,
    Productions,
    Repeat,
    RuleReference,
    children,
    descendants,
    rules_that,
)
from gateway.request import GrammarEngine

NARROW_CLASS, WIDE_CLASS = 4, 100
# A character class with more characters or more letters than these limits is "wide": it matches
# much of a vocabulary, and so is slow to compile.
MAX_NARROW_SIZE, MAX_NARROW_LETTERS = 20, 6
PROPERTY = ARRAY_ITEM = BRANCH = 20
NUMBER_BOUND = 300


class CostLimits(NamedTuple):
    """Limits on a grammar's compile cost. A costly schema keyword is left out, and not refused."""

    grammar: int
    all_keywords: int
    one_keyword: int


LIMITS = {
    GrammarEngine.XGRAMMAR: CostLimits(100_000, 50_000, 12_800),
    GrammarEngine.OLD_XGRAMMAR: CostLimits(26_000, 4_000, 3_200),
}


def cost_of_rules(rules: Productions, engine: GrammarEngine) -> int:
    """The estimated cost for xgrammar to compile a whole regex or GBNF grammar."""

    def has_wide_class(rule: Expression, wide_rules: Collection[str]) -> bool:
        return any(_is_wide(part, wide_rules) for part in descendants(rule))

    wide_rules = rules_that(has_wide_class, rules)
    cost = sum(cost_of(rule, wide_rules) for rule in rules.values())
    # Old xgrammar's compile time also grows with the square of each repetition's count.
    if engine is GrammarEngine.OLD_XGRAMMAR:
        repeats = (p for rule in rules.values() for p in descendants(rule) if isinstance(p, Repeat))
        cost += sum((repeat.most or repeat.least) ** 2 // 200 for repeat in repeats)
    return cost


def cost_of(expression: Expression, wide_rules: Collection[str] = (), copied: bool = False) -> int:
    """The estimated compile cost of an expression, with its counted repetitions written out.

    xgrammar may inline a rule into each copy, so a `copied` reference costs as much as a class.
    """
    match expression:
        case Characters() if expression.size > 1:
            return WIDE_CLASS if _is_wide(expression, wide_rules) else NARROW_CLASS
        case RuleReference() if copied:
            return WIDE_CLASS if _is_wide(expression, wide_rules) else NARROW_CLASS
        case Repeat(item, least, most):
            copies = most or least + 1
            return copies * cost_of(item, wide_rules, copied or copies > 2)
    return sum(cost_of(part, wide_rules, copied) for part in children(expression)) or 1


def _is_wide(expression: Expression, wide_rules: Collection[str]) -> bool:
    if isinstance(expression, Characters):
        letters = (chr(c).isalpha() for a, b in expression.ranges for c in range(a, b + 1))
        return expression.size > MAX_NARROW_SIZE or sum(letters) > MAX_NARROW_LETTERS
    return isinstance(expression, RuleReference) and expression.name in wide_rules


class Budget:
    """Tracks how much more estimated compile cost one grammar may add before it hits its limits."""

    def __init__(self, engine: GrammarEngine) -> None:
        self._left, self._left_for_keywords, self._keyword_limit = LIMITS[engine]

    def charge(self, cost: int, advice: str) -> None:
        """Count the compile cost of a part of a grammar that cannot be left out.

        Raises `GuideError`, ending in `advice`, once the grammar is over its limit.
        """
        self._left -= cost
        if self._left < 0:
            raise GuideError(
                "it is too complex for the backend to compile without stalling other requests; "
                + advice
            )

    def affords(self, cost: int) -> bool:
        """Whether an optional schema keyword is cheap enough to send, and if so add its cost.

        A keyword that is not sent to the backend is still enforced on the finished output.
        """
        if cost > min(self._keyword_limit, self._left_for_keywords):
            return False
        self._left_for_keywords -= cost
        return True
