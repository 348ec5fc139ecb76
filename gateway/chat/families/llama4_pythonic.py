"""Llama 4 writes its tool calls as a Python list: `[name(key="value"), …]`.

The list either starts the reply or follows `<|python_start|>`.
"""

from gateway.chat.reply.syntax.literals import PYTHON, member_start
from gateway.chat.reply.syntax.reader import Malformed, Reader, Reading
from gateway.chat.reply.tool_format import CallBuilder, ToolFormat


def read_call(reader: Reader, call: CallBuilder) -> Reading[None]:
    def argument(position: int) -> Reading[None]:
        key = yield from reader.name()
        yield from reader.expect("=")
        call.write(member_start(key, position))
        yield from PYTHON.value(reader, call.write)

    name = yield from reader.name()
    if not (yield from reader.peek("(")):
        raise Malformed
    call.start(name)
    call.write("{")
    yield from PYTHON.items(reader, "()", argument)
    call.write("}")


TOOL_FORMAT = ToolFormat(
    read_call, openers=("<|python_start|>",), closers=("<|python_end|>",), bare_start="["
)
