"""Reading tool calls and arguments that are written in JSON."""

from dataclasses import dataclass

from gateway.chat.reply.syntax.literals import JSON, PYTHON, Notation
from gateway.chat.reply.syntax.reader import Malformed, Reader, Reading, Write, read_whole
from gateway.chat.reply.tool_format import CallBuilder


def _notation_of_object(reader: Reader) -> Reading[Notation]:
    """JSON, unless the object that comes next starts as a Python dict, which models also write."""
    yield from reader.space()
    return PYTHON if (yield from reader.peek("{'")) else JSON


def read_json_arguments(reader: Reader, write: Write) -> Reading[None]:
    """Read a tool call's arguments: a JSON object, an object inside a string, or null for none."""
    yield from reader.space()
    if (yield from reader.accept("null")):
        write("{}")
    elif (yield from reader.peek('"')):
        read_whole((yield from JSON.string(reader)), lambda inner: JSON.object(inner, write))
    else:
        yield from (yield from _notation_of_object(reader)).object(reader, write)


@dataclass(frozen=True)
class JsonCall:
    """A call that is one JSON object, such as `{"name": …, "arguments": …}`, in any order."""

    name_key: str = "name"
    arguments_key: str = "arguments"  # Any model may also write `arguments` or `parameters`.
    other_keys: tuple[str, ...] = ("type", "id")
    envelope_key: str = "function"  # The key of an inner object that has the name and arguments.

    name = "JSON"
    delimiters = ()

    def read(self, reader: Reader, call: CallBuilder) -> Reading[None]:
        notation = yield from _notation_of_object(reader)
        unknown_keys: set[str] = set()
        early_arguments: list[str] = []  # A tool call's arguments, if they came before its name.

        def member(_: int, is_inner: bool = False) -> Reading[None]:
            key = yield from notation.key(reader)
            yield from reader.space()
            is_arguments = key in (self.arguments_key, "arguments", "parameters")
            if key == self.envelope_key and not is_inner and (yield from reader.peek("{")):
                yield from notation.items(reader, "{}", lambda position: member(position, True))
            elif key == self.name_key and not call.name:
                call.set_name((yield from notation.string(reader)), f', "{self.arguments_key}": ')
            elif not is_arguments or call.has_started or early_arguments:
                unknown_keys.update({key}.difference(self.other_keys))
                yield from notation.value(reader, lambda _: None)
            elif not call.name:
                yield from read_json_arguments(reader, early_arguments.append)
            else:
                call.start()
                yield from read_json_arguments(reader, call.write)

        yield from notation.items(reader, "{}", member)
        # An argument beside the arguments means that they were closed too early, and lack it.
        if unknown_keys and unknown_keys.intersection(call.schema_of(call.name).field_names):
            raise Malformed
        if not call.has_started:
            # A JSON object with a name and other keys, but no arguments, is data and not a call.
            if not call.name or (unknown_keys and not early_arguments):
                raise Malformed
            call.start()
            call.write("".join(early_arguments) or "{}")
