"""The syntax tree that regexes and GBNF grammars are both parsed into."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from gateway.grammar.compiling import GuideError

# The code points that a grammar may match: all but surrogates and NUL, which ends a C string.
ALL_CHARACTERS = ((1, 0xD7FF), (0xE000, 0x10FFFF))


@dataclass(frozen=True)
class Characters:
    """A grammar node that matches one character from sorted, disjoint ranges of code points."""

    ranges: tuple[tuple[int, int], ...]
    is_dot: bool = False  # True for a regex's `.`, which is sent as `.` and not as a class.

    @classmethod
    def of(cls, ranges: Iterable[tuple[int, int]]) -> Self:
        """Build a character set from ranges of code points, which may overlap or be unsorted."""
        merged: list[tuple[int, int]] = []
        for start, end in sorted(ranges):
            if merged and start <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
            else:
                merged.append((start, end))
        clipped = ((max(a, c), min(b, d)) for a, b in merged for c, d in ALL_CHARACTERS)
        return cls(tuple((start, end) for start, end in clipped if start <= end))

    @property
    def size(self) -> int:
        return sum(end - start + 1 for start, end in self.ranges)

    def complement(self) -> Self:
        starts = [0, *(end + 1 for _, end in self.ranges)]
        ends = [*(start - 1 for start, _ in self.ranges), 0x10FFFF]
        return self.of((a, b) for a, b in zip(starts, ends, strict=True) if a <= b)

    def without(self, other: "Characters") -> Self:
        return self.of(self.complement().ranges + other.ranges).complement()

    def as_class(self, spell: Callable[[int], str]) -> str:
        """Write the characters as a class, such as `[a-z]`. `spell` writes one code point."""
        # "Any character" is written "not NUL", since old xgrammar mishandles multi-byte ranges.
        complement = self.complement().ranges or ((0, 0),)
        is_negated = self.ranges[-1][1] == 0x10FFFF
        items = (
            spell(start) + ("" if start == end else f"-{spell(end)}")
            for start, end in (complement if is_negated else self.ranges)
        )
        return f"[{'^' if is_negated else ''}{''.join(items)}]"


@dataclass(frozen=True)
class Concatenation:
    """A grammar node that matches its items in order, or the empty string if it has none."""

    items: tuple["Expression", ...] = ()


@dataclass(frozen=True)
class Choice:
    """A grammar node that matches any one of its options, as `a|b` does."""

    options: tuple["Expression", ...]


@dataclass(frozen=True)
class Repeat:
    """A grammar node that matches `item` from `least` to `most` times, where None is unlimited."""

    item: "Expression"
    least: int
    most: int | None

    @property
    def quantifier(self) -> str:
        short = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((self.least, self.most))
        if self.least == self.most:
            return f"{{{self.least}}}"
        return short or f"{{{self.least},{'' if self.most is None else self.most}}}"


@dataclass(frozen=True)
class RuleReference:
    """A grammar node that refers to a GBNF rule by name."""

    name: str


Expression = Characters | Concatenation | Choice | Repeat | RuleReference
Productions = dict[str, Expression]
EMPTY = Concatenation()


def sequence(items: Iterable[Expression]) -> Expression:
    """Concatenate grammar nodes, flattening nested concatenations. A lone node is not wrapped."""
    flat = [part for i in items for part in (i.items if isinstance(i, Concatenation) else [i])]
    return flat[0] if len(flat) == 1 else Concatenation(tuple(flat))


def choice(options: Iterable[Expression]) -> Expression:
    """Build an alternation. xgrammar refuses an empty alternative, so `a|` becomes `a?`."""
    distinct = list(dict.fromkeys(options))
    rest = [option for option in distinct if option != EMPTY]
    chosen = Choice(tuple(rest)) if len(rest) > 1 else sequence(rest)
    return chosen if len(rest) == len(distinct) else repeat(chosen, 0, 1)


def repeat(item: Expression, least: int, most: int | None) -> Expression:
    if most is not None and most < least:
        raise GuideError(f"the repetition {{{least},{most}}} has its minimum above its maximum")
    if item == EMPTY or most == 0:
        return EMPTY
    return item if least == most == 1 else Repeat(item, least, most)


def children(expression: Expression) -> tuple[Expression, ...]:
    match expression:
        case Concatenation(parts) | Choice(parts):
            return parts
        case Repeat(item):
            return (item,)
    return ()


def descendants(expression: Expression) -> Iterator[Expression]:
    """A grammar node and all the nodes nested in it."""
    yield expression
    for child in children(expression):
        yield from descendants(child)


def rules_that(
    holds: Callable[[Expression, Collection[str]], bool], rules: Productions
) -> set[str]:
    """The names of the GBNF rules with a recursive property, found as a least fixed point.

    `holds` tests one rule, given the names of the rules that are already known to pass.
    """
    found: set[str] = set()
    while True:
        count = len(found)
        # GBNF rules mostly refer to later rules, so going backwards needs fewer rounds.
        for name in reversed(rules):
            if name not in found and holds(rules[name], found):
                found.add(name)
        if len(found) == count:
            return found


def unicode_escape(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
