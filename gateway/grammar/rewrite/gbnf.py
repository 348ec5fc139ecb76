"""Parsing a GBNF grammar with llguidance's parser, and writing it back in a small, safe syntax."""

import json
import re
from collections.abc import Collection
from functools import cache, partial
from itertools import groupby

from llguidance import gbnf_to_lark as syntax

from gateway.grammar import lark
from gateway.grammar.compiling import GuideError
from gateway.grammar.rewrite.expressions import (
    Characters,
    Choice,
    Concatenation,
    Expression,
    Productions,
    Repeat,
    RuleReference,
    children,
    choice,
    descendants,
    repeat,
    rules_that,
    sequence,
    unicode_escape,
)
from gateway.grammar.rewrite.regex import ANY, ParsedRegex, character_class
from gateway.request import GrammarEngine

LITERAL_CHARACTER = re.compile(r"\\x..|\\.|.", re.DOTALL)


def parse_gbnf(text: str) -> Productions:
    """Parse the GBNF rules reachable from `root`. Raises `GuideError` if a rule can never end."""
    parsed, rules, wanted = lark.parse(text), {}, ["root"]
    while wanted:
        if (name := wanted.pop()) not in rules:
            try:
                rules[name] = _expression(parsed[name].alternatives)
            except GuideError as error:
                raise GuideError(f"in the rule {name}, {error}") from error
            wanted += [e.name for e in descendants(rules[name]) if isinstance(e, RuleReference)]
    if endless := rules.keys() - rules_that(partial(_can_match, with_text=True), rules):
        raise GuideError(f"no text can fit the rule {min(endless)}, because it never ends")
    return rules


def write_gbnf(rules: Productions, engine: GrammarEngine) -> str:
    """Write rules as GBNF text, renaming them because xgrammar reserves names such as `true`."""
    names = {name: f"r{number}" for number, name in enumerate(rules)} | {"root": "root"}

    def class_member(code: int) -> str:
        # Escape all ASCII in a GBNF class, because xgrammar reads `\x41B` as one character.
        if code < 0x80:
            return f"\\x{code:02x}"
        # Non-ASCII members of a class are escaped only for old xgrammar, which needs that. vLLM may
        # compile with llguidance, which misreads such escapes.
        return unicode_escape(code) if engine is GrammarEngine.OLD_XGRAMMAR else chr(code)

    def write(expression: Expression) -> str:
        match expression:
            case RuleReference(name):
                return names[name]
            case Characters() if _is_literal(expression):
                return _literal([expression])
            case Characters():
                return expression.as_class(class_member)
            case Choice(options):
                return f"({' | '.join(map(write, options))})"
            case Repeat(Repeat() as item) if engine is not GrammarEngine.OLD_XGRAMMAR:
                # A nested repetition is written `(a* "")*`. Without the `""`, llguidance drops the
                # parentheses, and then fails on `a**`.
                return f'({write(item)} ""){expression.quantifier}'
            case Repeat(Concatenation() | Repeat() as item):
                return f"({write(item)}){expression.quantifier}"
            case Repeat(item):
                return write(item) + expression.quantifier
        runs = groupby(expression.items, _is_literal)
        parts = (
            _literal([*run]) if is_text else " ".join(map(write, run)) for is_text, run in runs
        )
        return " ".join(parts) or '""'

    def body(rule: Expression) -> str:
        return " | ".join(map(write, rule.options)) if isinstance(rule, Choice) else write(rule)

    return "\n".join(f"{names[name]} ::= {body(rule)}" for name, rule in rules.items())


def check_top_down(rules: Productions) -> None:
    """Refuse left recursion, and repeats of what can be empty, on which old xgrammar would hang.

    Old releases have a top-down parser, which either construct sends into an endless loop.
    """
    can_be_empty = rules_that(_can_match, rules)
    for name, rule in rules.items():
        repeats = (p for p in descendants(rule) if isinstance(p, Repeat) and p.most != 1)
        if any(_can_match(part.item, can_be_empty) for part in repeats):
            raise GuideError(
                f"the rule {name} repeats something that can be empty, which this backend's "
                "old version of xgrammar cannot compile"
            )

    def starts_safely(rule: Expression, safe: Collection[str]) -> bool:
        return all(name in safe for name in _leading_rules(rule, can_be_empty))

    if recursive := rules.keys() - rules_that(starts_safely, rules):
        raise GuideError(
            f"the rule {min(recursive)} leads to left recursion, which this backend's old version "
            "of xgrammar cannot compile"
        )


def _expression(node: syntax.ASTNode) -> Expression:
    match node:
        case syntax.RuleRefNode(name):
            return RuleReference(name)
        case syntax.LiteralNode(value):
            return sequence(map(_character, LITERAL_CHARACTER.findall(value)))
        case syntax.RegexNode(regex):
            # llguidance parses a GBNF class or `.` as a regex. GBNF's `.` also matches a newline.
            return ANY if regex == "." else character_class(regex)
        case syntax.RepetitionNode(item, least, most):
            return repeat(_expression(item), least, most)
        case syntax.AlternativeNode(options):
            return choice(map(_expression, options))
    return sequence(map(_expression, node.children()))


@cache
def _character(spelling: str) -> Expression:
    return ParsedRegex(spelling if len(spelling) > 1 else re.escape(spelling)).expression


def _is_literal(expression: Expression) -> bool:
    """Whether a grammar node is one printable character, tab or line break, to write in quotes."""
    if not (isinstance(expression, Characters) and expression.size == 1):
        return False
    character = chr(expression.ranges[0][0])
    return character.isprintable() or character in "\n\r\t"


def _literal(characters: list[Expression]) -> str:
    text = "".join(chr(c.ranges[0][0]) for c in characters if isinstance(c, Characters))
    return json.dumps(text, ensure_ascii=False)


def _can_match(expression: Expression, rules: Collection[str], with_text: bool = False) -> bool:
    """Whether a grammar node can match the empty string, or any string at all if `with_text`.

    `rules` names the GBNF rules that are already known to do so.
    """
    match expression:
        case RuleReference(name):
            return name in rules
        case Concatenation(items):
            return all(_can_match(item, rules, with_text) for item in items)
        case Choice(options):
            return any(_can_match(option, rules, with_text) for option in options)
        case Repeat(item, least):
            return least == 0 or _can_match(item, rules, with_text)
    return with_text


def _leading_rules(expression: Expression, can_be_empty: Collection[str]) -> set[str]:
    """The GBNF rules that an expression can enter before it has matched any character."""
    if isinstance(expression, RuleReference):
        return {expression.name}
    names: set[str] = set()
    for child in children(expression):
        names |= _leading_rules(child, can_be_empty)
        if isinstance(expression, Concatenation) and not _can_match(child, can_be_empty):
            break
    return names
