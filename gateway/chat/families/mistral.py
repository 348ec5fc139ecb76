"""Mistral writes `[TOOL_CALLS][{"name": …, "arguments": {…}}, …]`, or in its newer models
`[TOOL_CALLS]name[ARGS]{…}` for each call, with or without an id.
"""

from gateway.chat.reply.syntax.json_calls import JsonCall, read_json_arguments
from gateway.chat.reply.syntax.reader import Reader, Reading
from gateway.chat.reply.tool_format import CallBuilder, ToolFormat

CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"


class MistralCall:
    name = "JSON, or a name and then JSON"
    delimiters = (CALL_ID, ARGS)

    def read(self, reader: Reader, call: CallBuilder) -> Reading[None]:
        yield from reader.space()
        if (yield from reader.peek("{")):
            yield from JsonCall().read(reader, call)
            return
        call.set_name((yield from reader.name()), ARGS)
        if (yield from reader.accept(CALL_ID)) and not (yield from reader.peek(ARGS)):
            yield from reader.name()
        yield from reader.expect(ARGS)
        call.start()
        yield from read_json_arguments(reader, call.write)


TOOL_FORMAT = ToolFormat(MistralCall(), openers=("[TOOL_CALLS]",))
