"""Gemma 4 writes `<|tool_call>call:NAME{key:<|"|>text<|"|>,n:3}<tool_call|>`, with bare keys."""

from gateway.chat.reply.syntax.literals import Notation
from gateway.chat.reply.syntax.reader import Reader, Reading
from gateway.chat.reply.tool_format import CallBuilder, ToolFormat
from gateway.request import ReasoningTags

QUOTE = '<|"|>'
NOTATION = Notation(quotes=('"', "'"), raw_quotes=(QUOTE,))


def read_call(reader: Reader, call: CallBuilder) -> Reading[None]:
    yield from reader.expect("call:")
    call.start((yield from reader.name()))
    yield from NOTATION.object(reader, call.write)


TOOL_FORMAT = ToolFormat(
    read_call, openers=("<|tool_call>",), closers=("<tool_call|>",), inner_delimiters=(QUOTE,)
)
REASONING_TAGS = ReasoningTags("<|channel>thought\n", "<channel|>")
