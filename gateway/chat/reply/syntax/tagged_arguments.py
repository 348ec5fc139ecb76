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
LONGEST_NULL = 16  # The most characters that `null` or `None` takes, with whitespace around it.


@dataclass(frozen=True)
class TaggedArguments:
    """The tags around each argument of a call."""

    key_start: str
    # Each tag that may end an argument's name, and whether it marks the value as a string. None
    # leaves the value's type to the tool's schema.
    key_ends: Mapping[str, bool | None]
    value_ends: tuple[str, ...]
    call_ends: tuple[str, ...]  # What may follow the last argument. It is left unread.
    value_start: str = ""  # The tag that opens a value, in a format that has a separate one.

    @property
    def delimiters(self) -> tuple[str, ...]:
        return (self.key_start, *self.value_ends)

    def expect_tag(self, reader: Reader) -> Reading[None]:
        """Read any whitespace, after which an argument or the call's end must come."""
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
        """Read a value. Nothing in it is escaped, so only an end tag that a tag follows ends it."""
        # A line that starts another argument shows that this one's end tag is missing.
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
        # Only if the model ended the reply itself can no further argument have been meant.
        return reader.ending == "complete" and reader.ends_before(())


class _TypedValue:
    """Writes a value's raw text as JSON of one of the allowed types, or else as a string."""

    def __init__(self, types: set[str], write: Write) -> None:
        """With no `types`, any type is allowed."""
        self._types, self._write = types, write
        self._held: list[str] = []
        self._size, self._is_string = 0, False

    def write(self, text: str) -> None:
        self._held.append(text)
        self._size += len(text)
        # A long string is passed on as it comes, because it may be a whole file.
        if self._size > LONGEST_NULL and self._types - {"null"} == {"string"}:
            self._write_as_string()

    def end(self) -> None:
        text = "".join(self._held)
        # With no type to go by, a postcode or a phone number must not be read as Python would.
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
