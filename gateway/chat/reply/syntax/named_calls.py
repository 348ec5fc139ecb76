"""Reading a tool call that is the tool's name, and then its arguments in one of three notations."""

import re
from dataclasses import dataclass

from gateway.chat.reply.syntax.json_calls import read_json_arguments
from gateway.chat.reply.syntax.literals import JSON, Notation, member_start
from gateway.chat.reply.syntax.reader import Malformed, Reader, Reading, name_before
from gateway.chat.reply.syntax.tagged_arguments import TaggedArguments
from gateway.chat.reply.tool_format import CallBuilder

# In a call's head, these stand for the tool's name, and for an id or a number that is skipped.
NAME, OTHER = "\ue000", "\ue001"


@dataclass(frozen=True)
class ObjectArguments:
    """Arguments as one object, in JSON or a notation such as Gemma's `{key:<|"|>text<|"|>}`."""

    notation: Notation = JSON

    @property
    def name(self) -> str:
        return "JSON" if self.notation is JSON else "an object"

    @property
    def delimiters(self) -> tuple[str, ...]:
        return self.notation.raw_quotes

    def read(self, reader: Reader, call: CallBuilder) -> Reading[None]:
        yield from reader.space()
        if not (yield from reader.peek("{", '"', "null")):
            raise Malformed
        call.start()
        if self.notation is JSON:
            yield from read_json_arguments(reader, call.write)
        else:
            yield from self.notation.object(reader, call.write)


@dataclass(frozen=True)
class KeywordArguments:
    """Arguments as in a Python call: `(key="value", …)`."""

    notation: Notation
    assign: str = "="

    name = "keyword arguments"

    @property
    def delimiters(self) -> tuple[str, ...]:
        return self.notation.raw_quotes

    def read(self, reader: Reader, call: CallBuilder) -> Reading[None]:
        def argument(position: int) -> Reading[None]:
            key = yield from reader.name(self.assign)
            yield from reader.expect(self.assign)
            call.write(member_start(key, position))
            yield from self.notation.value(reader, call.write)

        if not (yield from reader.peek("(")):
            raise Malformed
        call.start()
        call.write("{")
        yield from self.notation.items(reader, "()", argument)
        call.write("}")


Arguments = ObjectArguments | KeywordArguments | TaggedArguments


@dataclass(frozen=True)
class NamedCall:
    """A call that is a head, which has the tool's name among fixed text, and then the arguments."""

    head: tuple[str, ...]  # Fixed text, `NAME` and `OTHER`. White space may come between any two.
    arguments: Arguments = ObjectArguments()
    prefix: str = ""  # A word before the head, such as `call:`, which models sometimes leave out.
    tail: str = ""  # Punctuation after the arguments.

    @property
    def name(self) -> str:
        return f"a name and then {self.arguments.name}"

    @property
    def delimiters(self) -> tuple[str, ...]:
        return (
            *(part for part in self.head if part not in (NAME, OTHER)),
            *self.arguments.delimiters,
        )

    def read(self, reader: Reader, call: CallBuilder) -> Reading[None]:
        if self.prefix:
            yield from reader.space()
            yield from reader.accept(self.prefix, re.sub(r"^\w+(?=\W)", "", self.prefix))
        for position, part in enumerate(self.head, 1):
            rest = "".join(self.head[position:]).replace(OTHER, "0")
            if part == NAME:
                call.set_name((yield from reader.name(rest)), rest)
            elif part == OTHER:
                yield from reader.space()
                yield from reader.run(name_before(rest[:1]))
            elif rest or not part.endswith(">"):
                yield from reader.expect(part)
            elif (yield from reader.expect(part, f"{part[:-1]}/>", f"{part[:-1]} />")) != part:
                call.start()  # A tag that closes itself is a call with no arguments.
                call.write("{}")
                return
        yield from self.arguments.read(reader, call)
        if self.tail:
            yield from reader.expect(self.tail)
