"""Reading tool calls and arguments that are written in JSON."""

from gateway.chat.reply.syntax.literals import JSON
from gateway.chat.reply.syntax.reader import Malformed, Reader, Reading, Write, read_whole
from gateway.chat.reply.tool_format import CallBuilder


def read_json_arguments(reader: Reader, write: Write) -> Reading[None]:
    """Read a tool call's arguments: a JSON object, an object inside a string, or null for none."""
    yield from reader.space()
    if (yield from reader.accept("null")):
        write("{}")
    elif (yield from reader.peek('"')):
        read_whole((yield from JSON.string(reader)), lambda inner: JSON.object(inner, write))
    else:
        yield from JSON.object(reader, write)


def read_json_call(reader: Reader, call: CallBuilder) -> Reading[None]:
    """Read a JSON tool call, `{"name": …, "arguments": …}`. Llama's key is `parameters`."""
    name: str | None = None
    has_other_keys = False
    early_arguments: list[str] = []  # A tool call's arguments, if they came before its name.

    def member(_: int) -> Reading[None]:
        nonlocal name, has_other_keys
        key = yield from JSON.key(reader)
        if key == "name" and name is None:
            name = yield from JSON.string(reader)
        elif key not in ("arguments", "parameters") or call.has_started or early_arguments:
            has_other_keys |= key not in ("type", "id")
            yield from JSON.value(reader, lambda _: None)
        elif name is None:
            yield from read_json_arguments(reader, early_arguments.append)
        else:
            call.start(name)
            yield from read_json_arguments(reader, call.write)

    yield from JSON.items(reader, "{}", member)
    if not call.has_started:
        # A JSON object with a name and other keys, but no arguments, is data and not a tool call.
        if name is None or (has_other_keys and not early_arguments):
            raise Malformed
        call.start(name)
        call.write("".join(early_arguments) or "{}")
