"""The syntax tree that regexes and GBNF grammars are both parsed into."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from gateway.grammar.compiling import GuideError

# Every character except NUL, which ends xgrammar's C strings, and the surrogates.
ALL_CHARACTERS = ((1, 0xD7FF), (0xE000, 0x10FFFF))


@dataclass(frozen=True)
class Characters:
    """Matches one character of a set, given as sorted and disjoint ranges of code points."""

    ranges: tuple[tuple[int, int], ...]
    is_dot: bool = False  # Whether the caller wrote a regex's `.`, which is sent as it is.

    @classmethod
    def of(cls, ranges: Iterable[tuple[int, int]]) -> Self:
        """The set of the characters in these ranges, which may overlap and be in any order."""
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
        """The set as `[...]`. `spell` writes one code point."""
        # Old xgrammar mishandles a range of multi-byte characters, so "any" is written "not NUL".
        complement = self.complement().ranges or ((0, 0),)
        is_negated = self.ranges[-1][1] == 0x10FFFF
        items = (
            spell(start) + ("" if start == end else f"-{spell(end)}")
            for start, end in (complement if is_negated else self.ranges)
        )
        return f"[{'^' if is_negated else ''}{''.join(items)}]"


@dataclass(frozen=True)
class Concatenation:
    """Matches each of its items in turn. With no items, it matches the empty string."""

    items: tuple["Expression", ...] = ()


@dataclass(frozen=True)
class Choice:
    """Matches any one of its options."""

    options: tuple["Expression", ...]


@dataclass(frozen=True)
class Repeat:
    """Matches `item` from `least` to `most` times. A `most` of None means no limit."""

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
    """Matches what the GBNF rule of this name matches."""

    name: str


Expression = Characters | Concatenation | Choice | Repeat | RuleReference
Productions = dict[str, Expression]
EMPTY = Concatenation()


def sequence(items: Iterable[Expression]) -> Expression:
    """A sequence with nested sequences flattened. A single item stands for itself."""
    flat = [part for i in items for part in (i.items if isinstance(i, Concatenation) else [i])]
    return flat[0] if len(flat) == 1 else Concatenation(tuple(flat))


def choice(options: Iterable[Expression]) -> Expression:
    """A choice with no empty option, which xgrammar refuses: `a|` becomes `a?`."""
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
    """An expression and everything inside it."""
    yield expression
    for child in children(expression):
        yield from descendants(child)


def rules_that(
    holds: Callable[[Expression, Collection[str]], bool], rules: Productions
) -> set[str]:
    """The rules with a property that depends on the rules they use: a least fixed point."""
    found: set[str] = set()
    while True:
        count = len(found)
        for name in reversed(rules):  # A rule mostly uses later ones, so this needs fewer rounds.
            if name not in found and holds(rules[name], found):
                found.add(name)
        if len(found) == count:
            return found


def unicode_escape(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
