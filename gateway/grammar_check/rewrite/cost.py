"""Estimating how long xgrammar takes to compile a grammar, which stalls TensorRT-LLM meanwhile.

xgrammar precomputes a token mask for each position in a grammar. The unit of cost is one literal
character. docs/guides.md gives the compile times behind these numbers.
"""

from gateway.grammar_check.rewrite.expressions import Characters, Expression, Repeat, children
from gateway.guides.compiling import GuideError
from gateway.request import GrammarEngine

NARROW_CLASS, WIDE_CLASS = 4, 100
WIDE_CLASS_SIZE = 20  # A class with more characters than this matches much of a vocabulary.
PROPERTY = ARRAY_ITEM = 20
NUMBER_BOUND = 300
# For each engine: the most that a grammar may cost, and the most for one keyword of a schema.
LIMITS = {GrammarEngine.XGRAMMAR: (100_000, 12_800), GrammarEngine.OLD_XGRAMMAR: (8_000, 3_200)}


def cost_of(expression: Expression) -> int:
    """The cost of an expression, with its counted repetitions written out."""
    match expression:
        case Characters() if expression.size > 1:
            return WIDE_CLASS if expression.size > WIDE_CLASS_SIZE else NARROW_CLASS
        case Repeat(item, least, most):
            return (most or least + 1) * cost_of(item)
    return sum(map(cost_of, children(expression))) or 1


class Budget:
    """The compile cost that one grammar has left."""

    def __init__(self, engine: GrammarEngine) -> None:
        self._left, self._keyword_limit = LIMITS[engine]
        self._left_for_keywords = self._left // 2

    def charge(self, cost: int, advice: str) -> None:
        """Pay for something that cannot be left out, or raise `GuideError`."""
        self._left -= cost
        if self._left < 0:
            raise GuideError(
                "it is too complex for the backend to compile without stalling other requests; "
                + advice
            )

    def affords(self, cost: int) -> bool:
        """Pay for a schema keyword if it is cheap enough. If not, only the validator gets it."""
        if cost > min(self._keyword_limit, self._left_for_keywords):
            return False
        self._left_for_keywords -= cost
        return True
