"""GLM 4.5 and later write each argument of a tool call as a pair of tags.

`<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`
"""

from gateway.chat.reply.syntax.reader import Reader, Reading
from gateway.chat.reply.syntax.tagged_arguments import TaggedArguments
from gateway.chat.reply.tool_format import CallBuilder, ToolFormat

OPENER, CLOSER = "<tool_call>", "</tool_call>"
KEY_END, VALUE_START = "</arg_key>", "<arg_value>"
ARGUMENTS = TaggedArguments(
    "<arg_key>", {KEY_END: None}, ("</arg_value>",), (OPENER, CLOSER), VALUE_START
)


def read_call(reader: Reader, call: CallBuilder) -> Reading[None]:
    name = yield from reader.name()
    yield from ARGUMENTS.expect_tag(reader)
    call.start(name)
    yield from ARGUMENTS.read(reader, call)


TOOL_FORMAT = ToolFormat(
    read_call,
    openers=(OPENER,),
    closers=(CLOSER,),
    inner_delimiters=(*ARGUMENTS.delimiters, KEY_END, VALUE_START),
)
