"""Compiling a `Grammar` into an llguidance matcher."""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import GbnfToLarkError

from gateway.grammar import lark, relaxing
from gateway.request import Grammar

JSON_OPTIONS: Any = {
    # Guided JSON has fixed separators. Optional whitespace would be a choice between any two
    # tokens, which would leave few forced tokens to fast-forward.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Skip the schema keywords that no grammar can enforce: ordinary schemas use uniqueItems.
    "lenient": True,
    "coerce_one_of": True,
}


class GuideError(ValueError):
    """The error for a grammar that cannot be used, or for a token that a grammar does not allow."""


def compile_matcher(grammar: Grammar, vocabulary: LLTokenizer, *, exact: bool = False) -> LLMatcher:
    """Compile a grammar, or raise `GuideError`.

    An `exact` matcher accepts every text that the grammar allows, but is too slow for computing
    token masks. It is for validating a finished output.
    """
    try:
        source = _source(grammar, exact)
    except (ValueError, IndexError, GbnfToLarkError, RecursionError) as error:
        raise GuideError(_brief(str(error))) from error
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=limits)
    # A grammar that matches no text at all fails only when its first token mask is computed.
    matcher.compute_bitmask()
    check(matcher)
    return matcher


def check(matcher: LLMatcher) -> None:
    """Raise `GuideError` if the matcher has failed. llguidance records errors and raises none."""
    if matcher.is_error():
        error = matcher.get_error()
        raise GuideError("no text can fit it" if error.startswith("NoExtension") else _brief(error))


def ascii_classes(pattern: str) -> str:
    r"""A regex with `\d`, `\w` and `\s` limited to ASCII, which is how xgrammar reads them."""
    return regex_to_lark(pattern, "dws")


def _source(grammar: Grammar, exact: bool) -> str:
    match grammar.kind:
        case "regex":
            pattern = grammar.text if exact else ascii_classes(grammar.text)
            return LLMatcher.grammar_from_regex(pattern)
        case "ebnf":
            return lark.to_lark(grammar.text, exact=exact)
        case "json":
            return LLMatcher.grammar_from_json_schema({"type": "object"}, defaults=JSON_OPTIONS)
        case "json_schema":
            try:
                parsed = json.loads(grammar.text)
            except json.JSONDecodeError as error:
                raise ValueError(f"the schema is not JSON ({error})") from error
            schema = json.dumps({} if parsed is True else relaxing.for_guide(parsed))
            return LLMatcher.grammar_from_json_schema(schema, defaults=JSON_OPTIONS)


def _brief(error: str) -> str:
    """Shorten an llguidance error to its reason, dropping its quote of the translated grammar."""
    reason = re.search(r"^error: (.*)", error, re.MULTILINE)
    line = f"bad regex: {reason[1]}" if reason else error.partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): ", "", line)[:300]
