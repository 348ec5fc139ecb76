"""An incremental reader of a model's answer, on which every tool-call parser is written.

A parser is a generator that reads as if it had the whole text: `yield from reader.expect("{")`.
It is suspended whenever it needs text that has not come yet. So no split into tokens can change
its result, and no text is scanned again when more arrives.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterable
from functools import lru_cache
from typing import Literal, TypeVar

from gateway.stream.events import Marker

T = TypeVar("T")
Reading = Generator[None, None, T]  # A parser: it yields to wait for more text, and returns a `T`.
Write = Callable[[str], object]
# How an answer ended: as the model meant, at a stop sequence, or by the token limit or an error.
TextEnding = Literal["complete", "stopped", "cut_short"]

# The reader stores each special token that delimits tool calls as one lone surrogate, counted from
# this one. Decoded text can never contain a lone surrogate.
FIRST_SURROGATE = 0xD800
SPACE = re.compile(r"\s*")
MAX_ODD_NAMES = 32  # Each is compiled into a regex, with all its prefixes.


class Malformed(ValueError):
    """The model's output does not fit the tool-call syntax that the parser expects."""


class Reader:
    """A cursor in a model's streamed answer, through which a tool-call parser reads.

    Methods take and return delimiters by their spelling. A delimiter that is one of the special
    tokens in `markers` matches only that token, and not ordinary text that spells it.
    """

    def __init__(self, markers: Iterable[str] = ()) -> None:
        self._markers = tuple(markers)
        self._spellings = dict(enumerate(self._markers, FIRST_SURROGATE))
        self._text, self._at = "", 0
        # The text consumed since `cut` was last called is `_earlier`, and then `_text[_start:_at]`.
        self._earlier: list[str] = []
        self._start = 0
        self.ending: TextEnding | None = None  # How the answer ended, or None until it has.
        # The names of tools or arguments to expect, which may have any punctuation in them.
        self.known: Collection[str] = ()

    def add(self, segment: str | Marker) -> None:
        if isinstance(segment, Marker):
            segment = _with_surrogates(segment.spelling, self._markers)
        self._earlier.append(self._text[self._start : self._at])
        self._text, self._at, self._start = self._text[self._at :] + segment, 0, 0

    def consume_if_plain(self, text: str, starts: frozenset[str]) -> bool:
        """Consume new text at once, if all before it is read and it has none of these characters.

        This is what `add` and `until` would do, at a fraction of the cost.
        """
        if self._at < len(self._text) or not starts.isdisjoint(text):
            return False
        if self._text:
            self.add("")
        self._earlier.append(text)
        return True

    def cut(self) -> str:
        """Take the text consumed since the last call. `spelled` restores its special tokens."""
        text = "".join(self._earlier) + self._text[self._start : self._at]
        self._earlier, self._start = [], self._at
        return text

    def spelled(self, text: str) -> str:
        """The text with each special token's placeholder character replaced by its spelling."""
        return text.translate(self._spellings) if self._spellings else text

    def rewind(self, delimiters: tuple[str, ...], text: str, *, to_first: bool) -> str:
        """Backtrack the parser to the first or last delimiter in `text`. Returns the text before.

        `text` is from the latest `cut`. A delimiter at its very start does not count.
        """
        pattern, _ = _compiled(delimiters, self._markers, True)
        if not (starts := [found.start() for found in pattern.finditer(text, 1)]):
            return text
        start = starts[0 if to_first else -1]
        self._text, self._at, self._start = text[start:] + self._text[self._at :], 0, 0
        return text[:start]

    def peek(self, *delimiters: str) -> Reading[str | None]:
        """The longest of the given delimiters that comes next in the text, left unread, or None."""
        while True:
            pattern, spellings = _compiled(delimiters, self._markers, bool(self.ending))
            found = pattern.match(self._text, self._at)
            if not (found and found.lastgroup == "unfinished"):
                return spellings[found[0]] if found else None
            yield

    def accept(self, *delimiters: str) -> Reading[str | None]:
        """Consume one of the given delimiters if it comes next in the text, and return it."""
        if found := (yield from self.peek(*delimiters)):
            self._at += len(_with_surrogates(found, self._markers))
        return found

    def expect(self, *delimiters: str) -> Reading[str]:
        """Skip whitespace and consume one of the given delimiters, or raise `Malformed`."""
        yield from self.space()
        if found := (yield from self.accept(*delimiters)):
            return found
        raise Malformed

    def until(self, delimiters: tuple[str, ...], write: Write) -> Reading[str | None]:
        """Pass the model's text to `write` as it arrives, up to a delimiter, which is left unread.

        Returns that delimiter, or None if the text ends first.
        """
        while True:
            pattern, spellings = _compiled(delimiters, self._markers, bool(self.ending))
            found = pattern.search(self._text, self._at)
            start, self._at = self._at, found.start() if found else len(self._text)
            if start < self._at:
                write(self.spelled(self._text[start : self._at]))
            if not (found and found.lastgroup == "unfinished"):
                return spellings[found[0]] if found else None
            yield

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read the longest run of a character class, given as a pattern such as `[a-z]*`."""
        pieces = []
        while True:
            found = characters.match(self._text, self._at)
            assert found
            pieces.append(found[0])
            self._at = found.end()
            if self._at < len(self._text) or self.ending:
                return self.spelled("".join(pieces))
            yield

    def space(self) -> Reading[str]:
        return self.run(SPACE)

    def skip(self, delimiters: tuple[str, ...]) -> Reading[str]:
        """Read any run of whitespace and these delimiters."""
        pieces = [(yield from self.space())]
        while found := (yield from self.accept(*delimiters)):
            pieces += [found, (yield from self.space())]
        return "".join(pieces)

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read a run of these characters, or else a name in `known` that has others too."""
        odd = [name for name in self.known if not characters.fullmatch(name)][:MAX_ODD_NAMES]
        return (odd and (yield from self.accept(*odd))) or (yield from self.run(characters))

    def name(self, before: str = "") -> Reading[str]:
        """Read any whitespace, and then a tool's or argument's name, which `before` follows."""
        yield from self.space()
        if name := (yield from self.word(name_before(before[:1]))):
            return name
        raise Malformed

    def characters(self, count: int) -> Reading[str]:
        while len(self._text) - self._at < count:
            if self.ending:
                raise Malformed
            yield
        self._at += count
        return self.spelled(self._text[self._at - count : self._at])

    def ends_before(self, delimiters: tuple[str, ...]) -> bool:
        """Whether the answer has ended at the cursor, or part-way through one of the delimiters."""
        pattern, _ = _compiled(delimiters, self._markers, False)
        return bool(self.ending and pattern.fullmatch(self._text, self._at))


def read_whole(text: str, parse: Callable[[Reader], Reading[object]]) -> None:
    """Run a parser on a complete text. Raises `Malformed` unless it reads all of that text."""
    reader = Reader()
    reader.add(text)
    reader.ending = "complete"
    list(parse(reader))
    if text[len(reader.cut()) :].strip():
        raise Malformed


@lru_cache(64)
def name_before(character: str) -> re.Pattern[str]:
    """The characters that any name may have, in a syntax in which this one ends it.

    Where that is `>`, a slash ends the name too, since the tag may close itself.
    """
    end = "" if character.isalnum() else re.escape(character.replace(">", "/"))
    return re.compile(rf'[^\s<>\[\](){{}}"=\ud800-\udfff{end}]*')


@lru_cache(1024)
def _with_surrogates(delimiter: str, markers: tuple[str, ...]) -> str:
    for code, marker in sorted(enumerate(markers, FIRST_SURROGATE), key=lambda m: -len(m[1])):
        delimiter = delimiter.replace(marker, chr(code))
    return delimiter


@lru_cache(1024)
def _compiled(
    delimiters: tuple[str, ...], markers: tuple[str, ...], has_ended: bool
) -> tuple[re.Pattern[str], dict[str, str]]:
    """A regex that matches any of the delimiters, and a map from each match to its delimiter.

    Until the answer ends, the group `unfinished` matches a partial delimiter at the text's end.
    """
    spellings = {_with_surrogates(delimiter, markers): delimiter for delimiter in delimiters}
    choices = list(map(re.escape, sorted(spellings, key=len, reverse=True)))
    if not has_ended:
        starts = {re.escape(text[:size]) for text in spellings for size in range(len(text))}
        choices.insert(0, rf"(?P<unfinished>(?:{'|'.join(starts)})\Z)")
    return re.compile("|".join(choices) or "(?!)"), spellings
