"""Mistral writes tool calls as `[TOOL_CALLS][{"name": …, "arguments": {…}}, …]`.

Its newer models write `[TOOL_CALLS]name[ARGS]{…}` for each call, and reason in `[THINK]` tags.
"""

from gateway.chat.reply.syntax.json_calls import read_json_arguments, read_json_call
from gateway.chat.reply.syntax.reader import Reader, Reading
from gateway.chat.reply.tool_format import CallBuilder, ToolFormat
from gateway.request import ReasoningTags

CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"


def read_call(reader: Reader, call: CallBuilder) -> Reading[None]:
    yield from reader.space()
    if (yield from reader.peek("{")):
        yield from read_json_call(reader, call)
        return
    name = yield from reader.name()
    if (yield from reader.accept(CALL_ID)) and not (yield from reader.peek(ARGS)):
        yield from reader.name()
    yield from reader.expect(ARGS)
    call.start(name)
    yield from read_json_arguments(reader, call.write)


TOOL_FORMAT = ToolFormat(read_call, openers=("[TOOL_CALLS]",), inner_delimiters=(CALL_ID, ARGS))
REASONING_TAGS = ReasoningTags("[THINK]", "[/THINK]")
