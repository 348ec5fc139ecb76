"""Pins the output of Python's private regex parser, which `grammar/rewrite/regex.py` reads.

A failure here means that this Python's `re._parser` has changed, and that module must follow it.
"""

import re

import pytest

from gateway.grammar.rewrite.regex import PARSER

A, BC = [("LITERAL", 97)], [("LITERAL", 98), ("LITERAL", 99)]
CLASSES = ["DIGIT", "NOT_DIGIT", "WORD", "NOT_WORD", "SPACE", "NOT_SPACE"]
SHAPES = {
    "a": A,
    "[^a]": [("NOT_LITERAL", 97)],
    ".": [("ANY", None)],
    "[^a-cx]": [("IN", [("NEGATE", None), ("RANGE", (97, 99)), ("LITERAL", 120)])],
    r"[\d\D\w\W\s\S]": [("IN", [("CATEGORY", f"CATEGORY_{name}") for name in CLASSES])],
    r"\d": [("IN", [("CATEGORY", "CATEGORY_DIGIT")])],
    "a|bc": [("BRANCH", (None, [A, BC]))],
    "(a)": [("SUBPATTERN", (1, 0, 0, A))],
    "(?i-s:a)": [("SUBPATTERN", (None, re.IGNORECASE, re.DOTALL, A))],
    "a{2,3}": [("MAX_REPEAT", (2, 3, A))],
    "a*?": [("MIN_REPEAT", (0, "MAXREPEAT", A))],
    "^$": [("AT", "AT_BEGINNING"), ("AT", "AT_END")],
    r"\A\Z": [("AT", "AT_BEGINNING_STRING"), ("AT", "AT_END_STRING")],
    r"\b\B": [("AT", "AT_BOUNDARY"), ("AT", "AT_NON_BOUNDARY")],
}
# Constructs that are refused, so only the name of the last node matters.
NAMES = {
    "(?=a)": "ASSERT",
    "(?!a)": "ASSERT_NOT",
    r"(a)\1": "GROUPREF",
    "(a)(?(1)b)": "GROUPREF_EXISTS",
    "(?>a)": "ATOMIC_GROUP",
    "a*+": "POSSESSIVE_REPEAT",
}


def plain(node):
    """A parse tree as lists and tuples, with each of the parser's constants as its name."""
    if isinstance(node, tuple):
        return tuple(map(plain, node))
    if isinstance(node, list | PARSER.SubPattern):
        return [plain(item) for item in node]
    return node if node is None or type(node) is int else str(node)


@pytest.mark.parametrize("pattern", SHAPES)
def test_pythons_private_parser_still_gives_the_tree_that_we_read(pattern):
    assert plain(PARSER.parse(pattern)) == SHAPES[pattern]


@pytest.mark.parametrize("pattern", NAMES)
def test_pythons_private_parser_still_has_our_name_for_a_refused_construct(pattern):
    assert plain(PARSER.parse(pattern))[-1][0] == NAMES[pattern]


def test_pythons_private_parser_still_reports_flags_and_an_unlimited_count():
    [(_, (_, most, _))] = tree = PARSER.parse("(?is)a*")
    assert most == PARSER.MAXREPEAT
    assert tree.state.flags == re.IGNORECASE | re.DOTALL | re.UNICODE
