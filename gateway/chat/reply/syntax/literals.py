"""Reading the values that models write, in JSON or a looser notation, and writing them as JSON.

The standard decoder would not do: it needs the whole text first, and it rounds long decimals.
"""

import codecs
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from itertools import count
from string import octdigits

from gateway.chat.reply.syntax.reader import Malformed, Reader, Reading, Write, read_whole

MAX_DEPTH = 64
WORD = re.compile(r"[-+.\w]*")
BARE_KEY = re.compile(r"[^:,{}\n]*")
JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
HEX_DIGITS = {"x": 2, "u": 4, "U": 8}  # The hex digits after a string's \x, \u and \U escapes.


@dataclass(frozen=True)
class Notation:
    """A syntax of literal values, such as JSON or Python, with parsers that convert it to JSON."""

    quotes: tuple[str, ...]  # The delimiters of strings that have backslash escapes.
    raw_quotes: tuple[str, ...] = ()  # The delimiters of strings without backslash escapes.
    # Whether to accept Python's constants, escapes, numbers, tuples, bare keys and trailing commas.
    is_loose: bool = True

    def value(self, reader: Reader, write: Write, depth: int = 0) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise Malformed
        yield from reader.space()
        match (yield from reader.peek("{", "[", "(", *self.quotes, *self.raw_quotes)):
            case "{":
                yield from self.object(reader, write, depth)
            case "[":
                yield from self._list(reader, write, depth, "[]")
            case "(" if self.is_loose:
                yield from self._list(reader, write, depth, "()")
            case None:
                write(self._word_as_json((yield from reader.run(WORD))))
            case _:
                write('"')
                yield from self._string(reader, lambda text: write(escaped(text)))
                write('"')

    def object(self, reader: Reader, write: Write, depth: int = 0) -> Reading[None]:
        def member(position: int) -> Reading[None]:
            write(member_start((yield from self.key(reader)), position))
            yield from self.value(reader, write, depth + 1)

        write("{")
        yield from self.items(reader, "{}", member)
        write("}")

    def items(
        self, reader: Reader, brackets: str, read_item: Callable[[int], Reading[None]]
    ) -> Reading[None]:
        """Read comma-separated items between two brackets. `read_item` gets each one's position."""
        opening, closing = brackets[0], brackets[1]
        yield from reader.expect(opening)
        for position in count():
            yield from reader.space()
            if (self.is_loose or not position) and (yield from reader.accept(closing)):
                return
            yield from read_item(position)
            if (yield from reader.expect(",", closing)) == closing:
                return

    def key(self, reader: Reader) -> Reading[str]:
        """Read the key of a JSON or Python object, and the colon after it."""
        if self.is_loose and not (yield from reader.peek(*self.quotes, *self.raw_quotes)):
            key = (yield from reader.word(BARE_KEY)).rstrip()
        else:
            key = yield from self.string(reader)
        yield from reader.expect(":")
        return key

    def string(self, reader: Reader) -> Reading[str]:
        pieces: list[str] = []
        yield from self._string(reader, pieces.append)
        return "".join(pieces)

    def to_json(self, text: str) -> str:
        """Convert a text that is exactly one literal value to JSON, or raise `Malformed`."""
        pieces: list[str] = []
        read_whole(text, lambda reader: self.value(reader, pieces.append))
        return "".join(pieces)

    def _list(self, reader: Reader, write: Write, depth: int, brackets: str) -> Reading[None]:
        def item(position: int) -> Reading[None]:
            if position:
                write(", ")
            return self.value(reader, write, depth + 1)

        write("[")
        yield from self.items(reader, brackets, item)
        write("]")

    def _string(self, reader: Reader, write: Write) -> Reading[None]:
        """Read a string literal. It may contain raw line breaks, which models often write."""
        quote = yield from reader.expect(*self.quotes, *self.raw_quotes)
        ends = (quote,) if quote in self.raw_quotes else (quote, "\\")
        while (yield from reader.until(ends, write)) == "\\":
            write((yield from self._escape(reader)))
        yield from reader.expect(quote)

    def _escape(self, reader: Reader) -> Reading[str]:
        escape = yield from reader.characters(2)
        escape += yield from reader.characters(HEX_DIGITS.get(escape[1], 0))
        if self.is_loose and escape[1] in octdigits:
            while len(escape) < 4 and (digit := (yield from reader.accept(*octdigits))):
                escape += digit
            return chr(int(escape[1:], 8))
        # A high surrogate's escape is followed by a second \u escape, for the low surrogate.
        if "\\ud800" <= escape.lower() <= "\\udbff":
            escape += yield from reader.characters(6)
        try:
            if not self.is_loose or escape[1] in "u/":
                text: str = json.loads(f'"{escape}"')
            elif escape[1] in "\n\\'\"abfnrtvxU":
                text = codecs.decode(escape, "unicode_escape")
            else:
                text = escape  # Python keeps an unknown escape, such as a regex's \d.
            text.encode()  # Reject a lone surrogate, which could not be sent as UTF-8.
        except ValueError as error:
            raise Malformed from error
        return text

    def _word_as_json(self, word: str) -> str:
        """Convert a number or a constant such as `True` to JSON. A number keeps all its digits."""
        # A leading zero marks a code such as 00731, which is not that number.
        if self.is_loose and not JSON_WORD.fullmatch(word) and not re.match(r"[-+]?0\d", word):
            with suppress(InvalidOperation):
                word = PYTHON_CONSTANTS.get(word) or str(Decimal(word))
        if not JSON_WORD.fullmatch(word):
            raise Malformed
        return word


JSON = Notation(('"',), is_loose=False)
PYTHON = Notation(('"', "'", '"""', "'''"))


def escaped(text: str) -> str:
    """Text as it is written inside a JSON string."""
    return json.encoder.encode_basestring(text)[1:-1]


def member_start(key: str, position: int) -> str:
    """The JSON that comes before the value of an object's member."""
    return f'{", " if position else ""}"{escaped(key)}": '
