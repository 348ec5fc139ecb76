"""Rewriting the JSON schemas of strings, numbers and enums into forms that xgrammar compiles."""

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

MAX_BOUND = 10**9  # The largest numeric bound that is sent. Old xgrammar keeps bounds in 32 bits.
# Numeric bounds closer than this to zero or to each other are not sent, because xgrammar rounds
# bounds, and may then find no number between them.
SMALLEST_STEP = 1e-3
# The string formats that are sent to xgrammar, each with its compile cost in `cost.WIDE_CLASS`es.
FORMATS = dict.fromkeys(("date", "time", "date-time", "duration", "ipv4", "ipv6", "uuid"), 1)
FORMATS |= dict.fromkeys(("email", "hostname", "uri"), 8)
# The characters that JSON escapes. xgrammar matches a `pattern` against the escaped string.
NEED_ESCAPES = Characters.of([(0, 0x1F), (ord('"'), ord('"')), (ord("\\"), ord("\\"))])


def is_safe_name(name: str) -> bool:
    """Whether a property name is safe for xgrammar. Some releases fail on names needing escapes."""
    return is_safe_value(name) and json.dumps(name, ensure_ascii=False) == f'"{name}"'


def is_safe_value(value: Any) -> bool:
    """Whether an `enum` or `const` value is safe for xgrammar: no NUL, and no number over 2**53."""
    if isinstance(value, str):
        return "\0" not in value
    if isinstance(value, list | dict):
        return all(map(is_safe_value, [*value, *value.values()] if type(value) is dict else value))
    return value is None or abs(value) <= 2**53


def count(keywords: Schema, keyword: str) -> int | None:
    """The value of a keyword such as `maxLength`, or None if it is absent or not a count."""
    return value if type(value := keywords.get(keyword)) is int and value >= 0 else None


def string_schema(keywords: Schema, budget: Budget) -> Schema | None:
    """Rewrite a string's JSON schema for xgrammar. Returns None if no string can fit."""
    least, most = count(keywords, "minLength"), count(keywords, "maxLength")
    if least is not None and most is not None and least > most:
        return None
    if most == 0:
        return {"enum": [""]}
    if pattern := _pattern(keywords.get("pattern")):
        # xgrammar ignores minLength and maxLength beside a pattern, so try to fold them into it.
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
    """Rewrite an `integer` or `number` schema for xgrammar. Returns None if no value can fit."""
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
    """A schema's tightest lower (`sign` +1) or upper (-1) bound, and whether it is exclusive."""
    name = "Minimum" if sign > 0 else "Maximum"
    inclusive, exclusive = keywords.get(name.lower()), keywords.get(f"exclusive{name}")
    unbounded = -sign * math.inf, False
    # In JSON Schema draft 4, `exclusiveMinimum` is a boolean that makes `minimum` exclusive.
    given: list[tuple[Any, bool]] = [unbounded, (inclusive, exclusive is True), (exclusive, True)]
    bounds = [(value, is_open) for value, is_open in given if type(value) in (int, float)]
    return max(bounds, key=lambda bound: (sign * bound[0], bound[1]))


def _pattern(pattern: Any) -> Expression | None:
    """Parse a schema's `pattern` to match a whole string, or None if xgrammar cannot take it."""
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
    """Fold length limits into a pattern such as `[a-z]+`. Other patterns are returned unchanged."""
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
