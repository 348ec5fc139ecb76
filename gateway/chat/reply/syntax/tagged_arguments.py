"""Reading arguments that are written as raw text between tags, as Qwen, GLM and DeepSeek do.

Nothing in such a value is escaped, so it may spell any tag. An end tag therefore counts only if
another tag follows it. A value with no end tag is ended at the next argument or at the end of the
call, unless it seems to have taken in some markup. That makes the call malformed.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from gateway.chat.reply.argument_types import ValueSchema, json_type
from gateway.chat.reply.syntax.literals import (
    JSON,
    JSON_WORD,
    MAX_DEPTH,
    PYTHON,
    PYTHON_CONSTANTS,
    escaped,
    member_start,
)
from gateway.chat.reply.syntax.reader import Malformed, Reader, Reading, Write
from gateway.chat.reply.tool_format import CallBuilder

KEY = "\ue002"  # In an end tag, this stands for the argument's name, as in `<city>Oslo</city>`.
LITERAL = re.compile(rf"\s*([\[{{]|({JSON_WORD.pattern}|{'|'.join(PYTHON_CONSTANTS)})\s*\Z)")
# A nullable string argument is held back up to this many characters, since it may be `null` or
# `None` with whitespace around it.
LONGEST_NULL = 16


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments that each have tags around them. A tag may have several spellings."""

    key_starts: tuple[str, ...]
    # Each tag that may end an argument's name, and whether it marks the value as a string. None
    # leaves the value's type to the tool's schema.
    key_ends: Mapping[str, bool | None]
    value_ends: tuple[str, ...]
    value_start: str = ""  # The tag that opens a value, in a format that has a separate one.
    quotes_strings: bool = False  # Whether a string is written as JSON, like every other value.
    item_key: str | None = None  # If lists and objects are tags too, the name of a list's items.

    name = "a tag for each argument"

    @property
    def delimiters(self) -> tuple[str, ...]:
        return (*self.key_starts, *self.key_ends, self.value_start, *self.value_ends)

    def read(self, reader: Reader, call: CallBuilder) -> Reading[None]:
        arguments = _ArgumentsReader(self, reader, call)
        yield from reader.space()
        is_json = yield from reader.peek("{")  # Models fall back on what they know best.
        if not (is_json or (yield from arguments.is_at_tag(call.format.closers))):
            raise Malformed
        call.start()
        if is_json:
            yield from JSON.object(reader, call.write)
        else:
            yield from arguments.read_members(ValueSchema.of(call.schema_of(call.name)))


class _ArgumentsReader:
    """Reads one call's tagged arguments, and writes them as JSON."""

    def __init__(self, syntax: TaggedArguments, reader: Reader, call: CallBuilder) -> None:
        self._syntax, self._reader, self._write = syntax, reader, call.write
        self._openers, self._closers = call.format.openers, call.format.closers
        stops = re.escape("".join({end[0] for end in syntax.key_ends}))
        self._key_characters = re.compile(rf'[^<>"\n\ud800-\udfff{stops}]*')
        self._has_guessed = False  # Whether a value has been ended without its end tag.

    def is_at_tag(self, ends: tuple[str, ...]) -> Reading[bool]:
        """Whether an argument, one of these end tags, another call or the reply's end is next."""
        reader = self._reader
        if (yield from reader.peek(*self._syntax.key_starts, *ends, *self._openers)):
            return True
        # A tool call may end with no tag only if the model itself ended the reply, not a limit.
        return reader.ending == "complete" and reader.ends_before(())

    def read_members(
        self, schema: ValueSchema, ends: tuple[str, ...] = (), depth: int = 0
    ) -> Reading[None]:
        """Read a call's arguments, or with `ends` the fields or items of a value that is nested."""
        syntax, reader, ends = self._syntax, self._reader, ends or self._closers
        keys: set[str] = set()
        is_list = False
        member = yield from self._read_key(ends)
        while member:
            key, is_string = member
            if not keys:
                is_list = bool(depth) and key == syntax.item_key and "object" not in schema.types
                self._write("[" if is_list else "{")
            elif key in keys and not is_list:
                raise Malformed
            self._write(", " * bool(keys) if is_list else member_start(key, len(keys)))
            keys.add(key)
            own, own_ends = schema.child(None if is_list else key), self._ends_of(key)
            may_nest = syntax.item_key and own.types != {"string"} and depth < MAX_DEPTH
            if may_nest and "string" not in own.types and (yield from self._is_at_key(own_ends)):
                yield from self.read_members(own, own_ends, depth + 1)
                yield from reader.expect(*own_ends)
                yield from reader.space()
                member = None
            else:
                value = _TypedValue(own.types, is_string, syntax, self._write)
                member = yield from self._read_value(value.write, own_ends, ends)
                value.end()
                if member and schema.rules_out(member[0]):
                    raise Malformed
            member = member or (yield from self._read_key(ends))
        self._write("{}" if not keys else "]" if is_list else "}")

    def _ends_of(self, key: str) -> tuple[str, ...]:
        return tuple(end.replace(KEY, key) for end in self._syntax.value_ends)

    def _is_at_key(self, ends: tuple[str, ...]) -> Reading[bool]:
        starts = self._syntax.key_starts
        return (yield from self._reader.peek(*starts, *ends, *self._openers)) in starts

    def _read_key(self, ends: tuple[str, ...]) -> Reading[tuple[str, bool | None] | None]:
        """Read up to the next value. Returns its key and if it is a string, or None at the end."""
        syntax, reader = self._syntax, self._reader
        if not (yield from self._is_at_key(ends)):
            return None
        yield from reader.accept(*syntax.key_starts)
        key = (yield from reader.word(self._key_characters)).strip()
        is_string = syntax.key_ends[(yield from reader.expect(*syntax.key_ends))]
        if syntax.value_start:
            yield from reader.expect(syntax.value_start)
        return key, is_string

    def _read_value(
        self, write_value: Write, own_ends: tuple[str, ...], outer_ends: tuple[str, ...]
    ) -> Reading[tuple[str, bool | None] | None]:
        """Read a raw value. If its end tag is missing, returns the key that came in its place."""
        reader, syntax = self._reader, self._syntax
        # If a tag is named for its argument, any markup in a value would look like the next one.
        starts = () if KEY in syntax.value_ends[0] else syntax.key_starts
        lines = tuple(f"\n{tag}" for tag in (*starts, *self._closers))
        tags = (*own_ends, *starts, *self._openers, *self._closers, *lines)
        # Once a value quotes the start of a call, the argument tags in it are text, in pairs.
        is_quoting, open_tags = False, 0
        has_markup = ends_in_tag = False

        def write(text: str) -> None:
            nonlocal has_markup, ends_in_tag
            has_markup |= not starts and syntax.key_starts[0][-1] in text
            if visible := text.rstrip():
                ends_in_tag = visible[-1] == own_ends[0][-1]  # It may be the end tag, misspelt.
            write_value(text)

        while found := (yield from reader.until(tags, write)):
            is_start = found.lstrip("\n") in starts
            if found in own_ends and not open_tags:
                yield from reader.accept(found)
                space = yield from reader.space()
                if (yield from self.is_at_tag(outer_ends)):
                    return None
                if self._has_guessed:
                    raise Malformed
                write((yield from self._without_padding(found + space, own_ends)))
                # An argument's end tag with no tag after it was just kept as part of the value.
                # If the start tag of another value follows, that end tag was real and the next
                # key's tags are broken. So watch for one, which makes the call malformed.
                tags += (syntax.value_start,) if syntax.value_start not in ("", *tags) else ()
            elif is_quoting or found in self._openers:
                # A tag that is named for its argument may be ended by a later call's, so give up.
                if not starts:
                    raise Malformed
                is_quoting, open_tags = True, open_tags + is_start - (found in own_ends)
                write((yield from reader.accept(found)) or "")
            elif found == syntax.value_start or (is_start and (has_markup or ends_in_tag)):
                raise Malformed
            elif is_start:
                self._has_guessed = True
                yield from reader.space()
                return (yield from self._read_key(()))
            else:
                text = yield from reader.skip(self._closers)
                if (yield from reader.peek(*self._openers)):
                    raise Malformed
                is_last = reader.ending == "complete" and reader.ends_before(())
                if is_last and not (has_markup or ends_in_tag):
                    return None
                write((yield from self._without_padding(text, own_ends)))
            has_markup = True
        raise Malformed

    def _without_padding(self, text: str, ends: tuple[str, ...]) -> Reading[str]:
        """Text that was read past, less any line break that belongs to the end tag after it."""
        end = yield from self._reader.peek(*ends)
        return text.removesuffix("\n") if f"\n{end}" in ends else text


class _TypedValue:
    """Converts a tool argument's raw text to JSON of a type its schema allows, else to a string."""

    def __init__(
        self, types: set[str], is_string: bool | None, syntax: TaggedArguments, write: Write
    ) -> None:
        """`types` are the JSON types that the schema allows, which is any if there are none.

        `is_string` is what the model says of the value. It counts only where the schema is open.
        """
        is_open = not types or "string" in types
        self._types = {"string"} if is_string and is_open else types
        self._syntax, self._write = syntax, write
        self._held: list[str] = []
        self._size, self._is_string = 0, False

    def write(self, text: str) -> None:
        self._held.append(text)
        self._size += len(text)
        # Stream a long string argument as it arrives, because it may be a whole file.
        is_raw_text = self._types - {"null"} == {"string"} and not self._syntax.quotes_strings
        if is_raw_text and self._size > LONGEST_NULL:
            self._write_as_string()

    def end(self) -> None:
        text, types, syntax = "".join(self._held), self._types, self._syntax
        if not text and syntax.item_key and "string" not in types:
            text = "[]" if "array" in types else "{}" if "object" in types else ""
        # Parse only what looks like JSON or a Python constant. Python's looser numbers would change
        # a postcode or a phone number.
        may_be_literal = types != {"string"} and LITERAL.match(text)
        if (may_be_literal or syntax.quotes_strings) and not self._is_string:
            with suppress(Malformed):
                value = PYTHON.to_json(text)
                kind = json_type(json.loads(value, parse_int=float))
                if kind in types or "string" not in types:
                    self._write(value)
                    return
        self._write_as_string()
        self._write('"')

    def _write_as_string(self) -> None:
        self._write(("" if self._is_string else '"') + escaped("".join(self._held)))
        self._held, self._is_string = [], True
