"""Qwen 3.5 and Qwen3-Coder write tool calls in tags, each on a line of its own.

`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`
"""

from gateway.chat.reply.syntax.reader import Reader, Reading
from gateway.chat.reply.syntax.tagged_arguments import TaggedArguments
from gateway.chat.reply.tool_format import CallBuilder, ToolFormat

FUNCTION, FUNCTION_END, CLOSER = "<function=", "</function>", "</tool_call>"
KEY_ENDS = dict.fromkeys((">\n", ">"))
ARGUMENTS = TaggedArguments(
    "<parameter=", KEY_ENDS, ("\n</parameter>", "</parameter>"), (FUNCTION_END, CLOSER)
)


def read_call(reader: Reader, call: CallBuilder) -> Reading[None]:
    name = yield from reader.name()
    yield from reader.expect(">")
    call.start(name)
    yield from ARGUMENTS.read(reader, call)
    yield from reader.accept(FUNCTION_END)


# Qwen models sometimes leave out `<tool_call>`, so `<function=` opens a tool call too.
TOOL_FORMAT = ToolFormat(
    read_call,
    openers=("<tool_call>", FUNCTION),
    closers=(CLOSER,),
    inner_delimiters=(*ARGUMENTS.delimiters, FUNCTION_END),
)
