"""Translating GBNF, the grammar format that backends take, into llguidance's Lark format."""

import re
from collections import Counter

from llguidance import gbnf_to_lark as syntax

ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[abfnrtv0]|[^\w\n])")
# Matches a GBNF string literal, character class or comment, or a line break within a rule.
LEXEME = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^]\\])*\]|#.*|\r|\n(?![ \t]*[\w-]+\s*::=)')
RULE = re.compile(r"^[ \t]*([\w-]+)\s*::=", re.MULTILINE)
CONTROLS = dict(zip("abfnrtv0", "\a\b\f\n\r\t\v\0", strict=True))
CHARACTER = re.compile(r"\\x..|.", re.DOTALL)


def parse(gbnf: str) -> dict[str, syntax.RuleNode]:
    """Parse a GBNF grammar into its rules. Raises if `root` or a referenced rule is undefined."""
    rules = syntax.GrammarParser().parse(_plain(gbnf))
    if missing := {"root"}.union(*map(_references, rules.values())) - rules.keys():
        raise ValueError(f"there is no rule named {min(missing)}")
    return rules


def to_lark(gbnf: str, *, exact: bool = False) -> str:
    """Translate GBNF to Lark. Each non-recursive rule becomes one lexeme, for quick token masks.

    Lexemes are greedy, so a recursive grammar may then reject some valid texts. With `exact`, each
    character is its own lexeme, which rejects no valid text but is too slow for token masks.
    """
    rules = parse(gbnf)
    regular = _regular_rules(rules)
    by_character = exact and "root" not in regular
    names = {
        name: f"R{n}" if name in regular and not by_character else f"r{n}"
        for n, name in enumerate(rules)
    }

    def lark(node: syntax.ASTNode) -> str:
        match node:
            case syntax.RuleRefNode(name):
                return names[name]
            case syntax.LiteralNode(value) if by_character and value:
                return " ".join(f'"{character}"' for character in CHARACTER.findall(value))
            case syntax.RepetitionNode(inner, least, most):
                return f"({lark(inner)}){{{least},{'' if most is None else most}}}"
            case syntax.SequenceNode(parts):
                return " ".join(map(lark, parts)) or '""'
            case syntax.AlternativeNode(options):
                return f"({' | '.join(map(lark, options))})"
        return str(node)

    lines = [f"{names[name]}: {lark(rule.alternatives)}" for name, rule in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _regular_rules(rules: dict[str, syntax.RuleNode]) -> set[str]:
    """The names of the GBNF rules that lead to no recursion, and so describe a regular language."""
    uses = {name: _references(rule) for name, rule in rules.items()}
    regular: set[str] = set()
    while more := {name for name in rules.keys() - regular if uses[name] <= regular}:
        regular |= more
    return regular


def _references(node: syntax.ASTNode) -> set[str]:
    if isinstance(node, syntax.RuleRefNode):
        return {node.name}
    return set().union(*map(_references, node.children()))


def _plain(gbnf: str) -> str:
    """GBNF as llguidance's parser needs it: one rule per line, and special characters escaped."""

    def plain(lexeme: re.Match[str]) -> str:
        if lexeme[0][0] not in '"[':
            return " "
        escaped = ESCAPE.sub(_plain_escape, lexeme[0])
        return re.sub("[&~\x7f\n]", lambda odd: f"\\x{ord(odd[0]):02x}", escaped)

    # Each remaining line break ends a GBNF rule, but llguidance would read on after a trailing `|`.
    text = LEXEME.sub(plain, gbnf) + "\n"
    text = re.sub(r"\|[ \t]*\n", '| ""\n', text)
    if twice := [name for name, count in Counter(RULE.findall(text)).items() if count > 1]:
        raise ValueError(f"the rule {twice[0]} is defined twice")
    return text


def _plain_escape(escape: re.Match[str]) -> str:
    """Respell a GBNF escape sequence, since llguidance lacks some and misreads `\\u00e9`."""
    body = escape[1]
    code = int(body[1:], 16) if len(body) > 1 else ord(CONTROLS.get(body, body))
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
