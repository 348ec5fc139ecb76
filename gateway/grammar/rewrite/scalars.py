"""The safe form of a JSON schema for a string, a number, or a list of allowed values."""

import json
import math
from typing import Any

from gateway.grammar.compiling import GuideError
from gateway.grammar.rewrite import cost, expressions
from gateway.grammar.rewrite.cost import Budget
from gateway.grammar.rewrite.expressions import Characters, Expression, Repeat
from gateway.grammar.rewrite.gbnf import check_top_down
from gateway.grammar.rewrite.regex import ANY, ParsedRegex, write_regex
from gateway.grammar.schemas import Schema

MAX_BOUND = 10**9  # Old xgrammar releases keep bounds in 32 bits.
SMALLEST_STEP = 1e-3  # xgrammar rounds a number's bounds, and may then find nothing between them.
# The formats that are sent, each with about as many wide classes as it takes to compile.
FORMATS = dict.fromkeys(("date", "time", "date-time", "duration", "ipv4", "ipv6", "uuid"), 1)
FORMATS |= dict.fromkeys(("email", "hostname", "uri"), 8)
# xgrammar applies a pattern to a string's JSON spelling, in which these characters need escapes.
NEED_ESCAPES = Characters.of([(0, 0x1F), (ord('"'), ord('"')), (ord("\\"), ord("\\"))])


def is_safe_name(name: str) -> bool:
    """Whether xgrammar can spell a property name. Some releases fail on one that needs escapes."""
    return is_safe_value(name) and json.dumps(name, ensure_ascii=False) == f'"{name}"'


def is_safe_value(value: Any) -> bool:
    """Whether xgrammar can spell a value of an `enum` or a `const`."""
    if isinstance(value, str):
        return "\0" not in value
    if isinstance(value, list | dict):
        return all(map(is_safe_value, [*value, *value.values()] if type(value) is dict else value))
    return value is None or abs(value) <= 2**53


def count(keywords: Schema, keyword: str) -> int | None:
    """The value of a keyword such as `maxLength`, or None if it is absent or not a count."""
    return value if type(value := keywords.get(keyword)) is int and value >= 0 else None


def string_schema(keywords: Schema, budget: Budget) -> Schema | None:
    """The schema to send for a string, or None if no string can fit."""
    least, most = count(keywords, "minLength"), count(keywords, "maxLength")
    if least is not None and most is not None and least > most:
        return None
    if most == 0:
        return {"enum": [""]}
    if pattern := _pattern(keywords.get("pattern")):
        # xgrammar ignores the lengths beside a pattern, so they are put into it if possible.
        for option in (_with_lengths(pattern, least or 0, most), pattern):
            if budget.affords(cost.cost_of(option)):
                return {"type": "string", "pattern": f"^{write_regex(option)}$"}
    name = str(keywords.get("format"))
    if name in FORMATS and budget.affords(FORMATS[name] * cost.WIDE_CLASS):
        return {"type": "string", "format": name}
    lengths = {"minLength": least, "maxLength": most}
    kept = {key: n for key, n in lengths.items() if n and budget.affords(n * cost.WIDE_CLASS)}
    return {"type": "string"} | kept


def number_schema(kind: str, keywords: Schema, budget: Budget) -> Schema | None:
    """The schema to send for an `integer` or a `number`. None if no such value can fit."""
    (low, low_is_open), (high, high_is_open) = _bound(keywords, +1), _bound(keywords, -1)
    if kind == "integer":
        if math.isfinite(low):
            low, low_is_open = math.floor(low) + 1 if low_is_open else math.ceil(low), False
        if math.isfinite(high):
            high, high_is_open = math.ceil(high) - 1 if high_is_open else math.floor(high), False
    if low > high or (low == high and (low_is_open or high_is_open)):
        return None
    if low == high and is_safe_value(low):
        return {"enum": [low]}
    schema: Schema = {"type": kind}
    if high - low >= SMALLEST_STEP:
        bounds = {
            "exclusiveMinimum" if low_is_open else "minimum": low,
            "exclusiveMaximum" if high_is_open else "maximum": high,
        }
        for keyword, bound in bounds.items():
            is_safe = bound == 0 or SMALLEST_STEP <= abs(bound) <= MAX_BOUND
            if is_safe and budget.affords(cost.NUMBER_BOUND):
                schema[keyword] = bound
    return schema


def _bound(keywords: Schema, sign: int) -> tuple[float, bool]:
    """The tightest lower bound (`sign` +1) or upper bound (-1), and whether it is exclusive."""
    name = "Minimum" if sign > 0 else "Maximum"
    inclusive, exclusive = keywords.get(name.lower()), keywords.get(f"exclusive{name}")
    # In draft 4, the exclusive keyword is a flag on the other one.
    unbounded = -sign * math.inf, False
    given: list[tuple[Any, bool]] = [unbounded, (inclusive, exclusive is True), (exclusive, True)]
    bounds = [(value, is_open) for value, is_open in given if type(value) in (int, float)]
    return max(bounds, key=lambda bound: (sign * bound[0], bound[1]))


def _pattern(pattern: Any) -> Expression | None:
    """A schema's `pattern` as an expression for a whole string, or None if it cannot be sent."""
    if not isinstance(pattern, str):
        return None
    try:
        parsed = ParsedRegex(pattern)
        # A schema's pattern may match anywhere in the string, but xgrammar's must match all of it.
        anything = [Repeat(ANY, 0, None)]
        before = [] if parsed.has_start_anchor else anything
        after = [] if parsed.has_end_anchor else anything
        expression = _without_escapes(expressions.sequence([*before, parsed.expression, *after]))
        check_top_down({"root": expression})
    except GuideError:
        return None
    return None if expression == expressions.EMPTY else expression


def _with_lengths(pattern: Expression, least: int, most: int | None) -> Expression:
    """A pattern such as `[a-z]+` with its count narrowed to these lengths. Others are unchanged."""
    if isinstance(pattern, Repeat) and isinstance(pattern.item, Characters):
        least = max(least, pattern.least)
        most = min(filter(None, (most, pattern.most)), default=None)
        if most is None or least <= most:
            return expressions.repeat(pattern.item, least, most)
    return pattern


def _without_escapes(expression: Expression) -> Expression:
    match expression:
        case Characters():
            if not (plain := expression.without(NEED_ESCAPES)).ranges:
                raise GuideError("the pattern needs a character that JSON escapes")
            return plain
        case Repeat(item, least, most):
            return Repeat(_without_escapes(item), least, most)
        case expressions.Choice(options):
            return expressions.choice(map(_without_escapes, options))
    return expressions.sequence(map(_without_escapes, expressions.children(expression)))
