"""DeepSeek 3.2 and 4 write tool calls in `DSML` tags, which mark each argument as string or not.

`<｜DSML｜invoke name="NAME"><｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>…`
"""

from gateway.chat.reply.syntax.reader import Reader, Reading
from gateway.chat.reply.syntax.tagged_arguments import TaggedArguments
from gateway.chat.reply.tool_format import CallBuilder, ToolFormat

SECTIONS = ("function_calls", "tool_calls")
OPENERS = ('<｜DSML｜invoke name="', *(f"<｜DSML｜{section}>" for section in SECTIONS))
CLOSERS = ("</｜DSML｜invoke>", *(f"</｜DSML｜{section}>" for section in SECTIONS))
IS_STRING = {'" string="true">': True, '" string="false">': False, '">': None}
ARGUMENTS = TaggedArguments(
    '<｜DSML｜parameter name="', IS_STRING, ("</｜DSML｜parameter>",), OPENERS + CLOSERS
)


def read_call(reader: Reader, call: CallBuilder) -> Reading[None]:
    name = yield from reader.name()
    yield from reader.expect('">')
    call.start(name)
    yield from ARGUMENTS.read(reader, call)


TOOL_FORMAT = ToolFormat(
    read_call, openers=OPENERS, closers=CLOSERS, inner_delimiters=ARGUMENTS.delimiters
)
