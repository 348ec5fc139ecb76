"""Incremental search for several patterns at once, in bytes or token ids.

This is an Aho-Corasick automaton, so each symbol costs the same however many patterns there are.
States are built when first reached, because most requests never leave the first few.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Generic, TypeVar

Pattern = TypeVar("Pattern", bound=Sequence[int])


@lru_cache(256)
def possible_starts(patterns: tuple[bytes, ...]) -> re.Pattern[bytes]:
    """A regex that finds where a pattern may start, judging by its first two bytes.

    A scanner with no partial match need not be fed input in which this finds nothing.
    """
    starts = (rb"%b(?:%b|\Z)" % (re.escape(each[:1]), re.escape(each[1:2])) for each in patterns)
    return re.compile(b"|".join(starts) or b"(?!)")


class _State(Generic[Pattern]):
    """An Aho-Corasick state: the last `depth` symbols seen are the start of each of `patterns`."""

    __slots__ = ("children", "depth", "fallback", "match", "onward", "undecided")

    def __init__(
        self, patterns: Iterable[Pattern], depth: int, fallback: "_State[Pattern] | None"
    ) -> None:
        self.depth = depth
        # The Aho-Corasick failure link: the state of the next shorter partial match.
        self.fallback: _State[Pattern] | None = fallback
        self.children: dict[int, _State[Pattern]] = {}
        self.onward: dict[int, list[Pattern]] = defaultdict(list)
        self.match: Pattern | None = fallback.match if fallback else None
        for pattern in patterns:
            if len(pattern) > depth:
                self.onward[pattern[depth]].append(pattern)
            elif pattern:
                self.match = pattern
        self.undecided: int = depth if self.onward or not fallback else fallback.undecided


class Scanner(Generic[Pattern]):
    """Reports pattern matches in input that arrives in pieces, including matches across pieces."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        self._root: _State[Pattern] = _State(patterns, 0, None)
        self._state: _State[Pattern] = self._root
        # The length of the input's longest suffix that could still grow into a pattern.
        self.undecided = 0

    def feed(self, symbols: Sequence[int], *, first: bool = False) -> list[tuple[int, Pattern]]:
        """Scan more input for patterns. Returns each match's end offset and its longest pattern.

        With `first`, the input after the first match is not read.
        """
        root, state, matches = self._root, self._state, []
        for end, symbol in enumerate(symbols, 1):
            if state is not root or symbol in root.onward:
                state = self._after(state, symbol)
                if state.match is not None:
                    matches.append((end, state.match))
                    if first:
                        break
        self._state, self.undecided = state, state.undecided
        return matches

    def _after(self, state: _State[Pattern] | None, symbol: int) -> _State[Pattern]:
        while state and symbol not in state.onward:
            state = state.fallback
        if state is None:
            return self._root
        if symbol not in state.children:
            fallback = self._after(state.fallback, symbol)
            state.children[symbol] = _State(state.onward[symbol], state.depth + 1, fallback)
        return state.children[symbol]
