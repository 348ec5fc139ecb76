"""DeepSeek 3.1 wraps a reply's tool calls in one pair of tags, and writes each call as:

`<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{…}<｜tool▁call▁end｜>`

V3 and R1 write `function` before the separator, and after it the name and fenced JSON.
"""

from gateway.chat.reply.syntax.json_calls import read_json_arguments
from gateway.chat.reply.syntax.reader import Reader, Reading
from gateway.chat.reply.tool_format import CallBuilder, ToolFormat

SEPARATOR, FENCE = "<｜tool▁sep｜>", "```"


class DeepSeekCall:
    name = "a name and then JSON"
    delimiters = (SEPARATOR,)

    def read(self, reader: Reader, call: CallBuilder) -> Reading[None]:
        name = yield from reader.name()
        yield from reader.expect(SEPARATOR)
        is_fenced = name == "function" and not (yield from reader.peek("{"))
        call.set_name((yield from reader.name()) if is_fenced else name, "")
        if is_fenced:
            yield from reader.expect(f"{FENCE}json", FENCE)
        call.start()
        yield from read_json_arguments(reader, call.write)
        if is_fenced:
            yield from reader.expect(FENCE)


TOOL_FORMAT = ToolFormat(
    DeepSeekCall(),
    openers=("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),
    closers=("<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"),
)
