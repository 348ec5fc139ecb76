"""Parsing a regex with Python's own parser, and writing it back in a small, safe syntax."""

import re
import warnings
from importlib import import_module
from typing import Any

from gateway.grammar.compiling import GuideError
from gateway.grammar.rewrite.expressions import (
    ALL_CHARACTERS,
    EMPTY,
    Characters,
    Choice,
    Concatenation,
    Expression,
    Repeat,
    choice,
    repeat,
    sequence,
    unicode_escape,
)

# Python's regex parser is private, so a new Python may change its output. The shape that this
# module relies on is pinned by tests/grammar/test_regex_parser.py.
PARSER = import_module("re._parser")
Respellings = list[tuple[re.Pattern[str], Any]]
# JavaScript allows a bare hyphen beside a class, as in [\w-.]. Other regex engines need an escape.
HYPHENS: Respellings = [
    (re.compile(r"(\\[dDsSwW])-"), r"\1\\x2d"),
    (re.compile(r"-(\\[dDsSwW])"), r"\\x2d\1"),
]
# Escapes that other regex dialects accept and Python does not, each with Python's spelling.
ESCAPES_FOR_PYTHON: Respellings = [
    *HYPHENS,
    (re.compile(r"\\[xu]\{([0-9a-fA-F]{1,6})\}"), lambda code: f"\\U{code[1]:0>8}"),
    (re.compile(r"\\z"), r"\\Z"),
]
OPERATORS_FOR_PYTHON: Respellings = [
    (re.compile(r"\(\?<(?=\w+>)"), "(?P<"),  # Python spells the group (?<name>…) as (?P<name>…).
    (re.compile(r"\{ *(\d+) *(,?) *(\d*) *\}"), r"{\1\2\3}"),  # Python needs {1, 3} without spaces.
]
ESCAPED_BACKSLASH_OR_HYPHEN = re.compile(r"(\\[\\-])")
ESCAPE_OR_CLASS = re.compile(r"(\\.|\[\^?\]?(?:\\.|[^]\\])*\])", re.DOTALL)
NAMED_CLASSES = {"POSIX class": r"\[:\^?[a-z]+:\]", "Unicode property": r"\\[pP](\{\w+\}|\w)"}
ASCII_CLASSES = {
    "DIGIT": Characters.of([(0x30, 0x39)]),
    "WORD": Characters.of([(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)]),
    "SPACE": Characters.of([(0x09, 0x0D), (0x20, 0x20)]),
}
ASCII = Characters.of([(0, 0x7F)])
ANY = Characters(ALL_CHARACTERS)
DOT = Characters(Characters.of([(0x0A, 0x0A)]).complement().ranges, is_dot=True)
# The regex constructs that no grammar can express, by their names in Python's parser. Each has a
# description for the error message, and a regex that finds its position.
UNSUPPORTED = {
    "ASSERT": ("a look-around", r"\(\?<?="),
    "ASSERT_NOT": ("a look-around", r"\(\?<?!"),
    "FAILURE": ("a look-around", r"\(\?<?!"),
    "GROUPREF": ("a back-reference", r"\\[1-9]|\(\?P="),
    "GROUPREF_EXISTS": ("a conditional group", r"\(\?\("),
    "ATOMIC_GROUP": ("an atomic group", r"\(\?>"),
    "POSSESSIVE_REPEAT": ("a possessive quantifier", r"[*+?}]\+"),
    "AT_BOUNDARY": ("a word boundary", r"\\b"),
    "AT_NON_BOUNDARY": ("a word boundary", r"\\B"),
    "AT": ("an anchor that is not at its start or end", r"(?<=[^[(|])\^|\$(?=[^)|])|\\[AZ]"),
}
MAX_CASE_FOLDED_RANGE = 2000
MAX_LISTED_CHARACTERS = 100


class ParsedRegex:
    """Parses a regex into an `Expression`. Raises `GuideError` naming any unsupported construct."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self.has_start_anchor = self.has_end_anchor = False
        unescaped = pattern.replace("\\\\", "  ")
        for name, syntax in NAMED_CLASSES.items():
            if found := re.search(syntax, unescaped):
                raise GuideError(
                    f"the regex has the {name} {found[0]} at position {found.start()}; "
                    "list the characters instead, as in [A-Za-z]"
                )
        pattern = respelled(pattern, ESCAPES_FOR_PYTHON)
        pattern = respelled(pattern, OPERATORS_FOR_PYTHON, outside=ESCAPE_OR_CLASS)
        try:
            # Python only warns of a regex set operation such as [a&&b], so make warnings errors.
            with warnings.catch_warnings(action="error"):
                tree = PARSER.parse(pattern)
        except (re.error, OverflowError, Warning) as error:
            raise GuideError(f"the regex has an unsupported or invalid part: {error}") from error
        self.expression = self._sequence(tree, tree.state.flags, at_start=True, at_end=True)

    def _sequence(self, tree: Any, flags: int, at_start: bool, at_end: bool) -> Expression:
        last = len(tree) - 1
        return sequence(
            self._item(str(kind), value, flags, at_start and n == 0, at_end and n == last)
            for n, (kind, value) in enumerate(tree)
        )

    def _item(self, kind: str, value: Any, flags: int, at_start: bool, at_end: bool) -> Expression:
        match kind:
            case "LITERAL" | "NOT_LITERAL" | "IN":
                return _one_character(kind, value, flags)
            case "ANY":
                return ANY if flags & re.DOTALL else DOT
            case "BRANCH":
                return choice(self._sequence(tree, flags, at_start, at_end) for tree in value[1])
            case "SUBPATTERN":
                _, added, removed, tree = value
                return self._sequence(tree, (flags | added) & ~removed, at_start, at_end)
            # Lazy and greedy quantifiers are alike here, since a regex must match the whole text.
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, tree = value
                item = self._sequence(tree, flags, False, False)
                return repeat(item, least, None if most == PARSER.MAXREPEAT else most)
            case "AT" if at_start and str(value).startswith("AT_BEGINNING"):
                self.has_start_anchor = True
                return EMPTY
            case "AT" if at_end and str(value).startswith("AT_END"):
                self.has_end_anchor = True
                return EMPTY
        name, syntax = UNSUPPORTED.get(str(value) if kind == "AT" else kind, UNSUPPORTED["AT"])
        found = re.search(syntax, self._pattern)
        where = f" at position {found.start()}" if found else ""
        raise GuideError(f"the regex has {name}{where}, which a grammar cannot express")


def write_regex(expression: Expression) -> str:
    """Write an expression as a regex that xgrammar and llguidance both read in the same way."""
    match expression:
        case Characters(is_dot=True):
            return "."
        case Characters([(code, _)]) if expression.size == 1 and chr(code).isprintable():
            return f"\\{chr(code)}" if chr(code) in r"\^$.|?*+()[]{}" else chr(code)
        case Characters():
            return expression.as_class(_class_member)
        case Choice(options):
            return f"({'|'.join(map(write_regex, options))})"
        case Repeat(Characters() | Choice() as item):
            return write_regex(item) + expression.quantifier
        case Repeat(item):
            return f"({write_regex(item)}){expression.quantifier}"
    assert isinstance(expression, Concatenation)
    return "".join(map(write_regex, expression.items))


def character_class(text: str) -> Expression:
    """Parse a GBNF class such as `[a-z]`, in which `&&` and `[:a:]` are ordinary characters."""
    try:
        with warnings.catch_warnings(action="ignore"):
            [(kind, value)] = PARSER.parse(respelled(text, ESCAPES_FOR_PYTHON))
    except re.error as error:
        raise GuideError(f"a character class is not valid: {error}") from error
    return _one_character(str(kind), value, flags=0)


def respelled(
    pattern: str, respellings: Respellings, outside: re.Pattern[str] = ESCAPED_BACKSLASH_OR_HYPHEN
) -> str:
    """Apply `respellings` to a regex's text, except in the parts that `outside` matches."""
    parts = outside.split(pattern)
    for spelling, replacement in respellings:
        parts[::2] = [spelling.sub(replacement, part) for part in parts[::2]]
    return "".join(parts)


def _class_member(code: int) -> str:
    is_plain = code < 0x80 and (chr(code).isalnum() or chr(code) in " _")
    return chr(code) if is_plain else unicode_escape(code)


def _one_character(kind: str, value: Any, flags: int) -> Expression:
    """Convert a regex's literal or class, listing a few non-ASCII members as alternatives.

    xgrammar up to 0.1.25 misreads a class that has non-ASCII members.
    """
    negation = [("NEGATE", None)] if kind == "NOT_LITERAL" else []
    characters = _class(value if kind == "IN" else [*negation, ("LITERAL", value)], flags)
    if characters.ranges[-1][1] < 0x80:
        return characters
    others = characters.without(ASCII)
    if others.size > MAX_LISTED_CHARACTERS:
        return characters
    listed = (Characters(((c, c),)) for start, end in others.ranges for c in range(start, end + 1))
    return choice(option for option in (characters.without(others), *listed) if option.ranges)


def _class(members: list[tuple[Any, Any]], flags: int) -> Characters:
    ranges: list[tuple[int, int]] = []
    for kind, value in members:
        if str(kind) == "CATEGORY":
            named = ASCII_CLASSES[str(value).rpartition("_")[2]]
            ranges += (named.complement() if "_NOT_" in str(value) else named).ranges
        elif str(kind) != "NEGATE":
            start, end = (value, value) if str(kind) == "LITERAL" else value
            ranges += [(start, end), *(_other_cases(start, end) if flags & re.IGNORECASE else [])]
    characters = Characters.of(ranges)
    if str(members[0][0]) == "NEGATE":
        characters = characters.complement()
    if not characters.ranges:
        raise GuideError("it has a character or class that matches only NUL, or nothing")
    return characters


def _other_cases(start: int, end: int) -> list[tuple[int, int]]:
    codes = range(start, min(end, start + MAX_CASE_FOLDED_RANGE) + 1)
    cases = (case for code in codes for case in (chr(code).lower(), chr(code).upper()))
    return [(ord(case), ord(case)) for case in cases if len(case) == 1]
