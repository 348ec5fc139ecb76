"""Reading arguments that are written as raw text between tags, as Qwen, GLM and DeepSeek do."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from gateway.chat.reply.argument_types import argument_types, json_type
from gateway.chat.reply.syntax.literals import (
    JSON_WORD,
    PYTHON,
    PYTHON_CONSTANTS,
    escaped,
    member_start,
)
from gateway.chat.reply.syntax.reader import Malformed, Reader, Reading, Write
from gateway.chat.reply.tool_format import CallBuilder

KEY = re.compile(r'[^<>"\n\ud800-\udfff]*')
LITERAL = re.compile(rf"\s*([\[{{]|({JSON_WORD.pattern}|{'|'.join(PYTHON_CONSTANTS)})\s*\Z)")
# A nullable string argument is held back up to this many characters, since it may be `null` or
# `None` with whitespace around it.
LONGEST_NULL = 16


@dataclass(frozen=True)
class TaggedArguments:
    """A tool-call syntax that puts tags around each argument, and its conversion to JSON."""

    key_start: str
    # Each tag that may end an argument's name, and whether it marks the value as a string. None
    # leaves the value's type to the tool's schema.
    key_ends: Mapping[str, bool | None]
    value_ends: tuple[str, ...]
    # The tags that may follow a tool call's last argument. They are left for the caller to read.
    call_ends: tuple[str, ...]
    value_start: str = ""  # The tag that opens a value, in a format that has a separate one.

    @property
    def delimiters(self) -> tuple[str, ...]:
        return (self.key_start, *self.value_ends)

    def expect_tag(self, reader: Reader) -> Reading[None]:
        """Skip whitespace, and raise `Malformed` unless an argument or the call's end is next."""
        yield from reader.space()
        if not (yield from self._is_at_tag(reader)):
            raise Malformed

    def read(self, reader: Reader, call: CallBuilder) -> Reading[None]:
        yield from self.expect_tag(reader)
        call.write("{")
        position = 0
        while (yield from reader.accept(self.key_start)):
            key = (yield from reader.run(KEY)).strip()
            is_string = self.key_ends[(yield from reader.expect(*self.key_ends))]
            if self.value_start:
                yield from reader.expect(self.value_start)
            call.write(member_start(key, position))
            if is_string is None:
                value = _TypedValue(argument_types(call.schema_of(call.name), key), call.write)
            else:
                value = _TypedValue({"string"} if is_string else set(), call.write)
            yield from self._read_value(reader, value.write)
            value.end()
            position += 1
        call.write("}")

    def _read_value(self, reader: Reader, write: Write) -> Reading[None]:
        """Read an argument's raw value.

        Values are not escaped, so an end tag counts only if another tag follows it.
        """
        # A line that starts a new argument means that the current value's end tag is missing.
        delimiters = (*self.value_ends, f"\n{self.key_start}")
        while (end := (yield from reader.until(delimiters, write))) in self.value_ends:
            yield from reader.accept(end)
            space = yield from reader.space()
            if (yield from self._is_at_tag(reader)):
                return
            write(end + space)
        raise Malformed

    def _is_at_tag(self, reader: Reader) -> Reading[bool]:
        if (yield from reader.peek(self.key_start, *self.call_ends)):
            return True
        # A tool call may end with no tag only if the model itself ended the reply, not a limit.
        return reader.ending == "complete" and reader.ends_before(())


class _TypedValue:
    """Converts a tool argument's raw text to JSON of a type its schema allows, else to a string."""

    def __init__(self, types: set[str], write: Write) -> None:
        """`types` are the JSON types that the argument may have. An empty set allows any."""
        self._types, self._write = types, write
        self._held: list[str] = []
        self._size, self._is_string = 0, False

    def write(self, text: str) -> None:
        self._held.append(text)
        self._size += len(text)
        # Stream a long string argument as it arrives, because it may be a whole file.
        if self._size > LONGEST_NULL and self._types - {"null"} == {"string"}:
            self._write_as_string()

    def end(self) -> None:
        text = "".join(self._held)
        # Parse an untyped argument only if it looks like JSON or a Python constant. Python's looser
        # numbers would change a postcode or a phone number.
        may_be_literal = self._types - {"string"} or (not self._types and LITERAL.match(text))
        if may_be_literal and not self._is_string:
            with suppress(Malformed):
                value = PYTHON.to_json(text)
                kind = json_type(json.loads(value, parse_int=float))
                if kind != "string" and (kind in self._types or "string" not in self._types):
                    self._write(value)
                    return
        self._write_as_string()
        self._write('"')

    def _write_as_string(self) -> None:
        self._write(("" if self._is_string else '"') + escaped("".join(self._held)))
        self._held, self._is_string = [], True
