"""Kimi K2 wraps its tool calls in section tags, and gives each an id that has the tool's name.

`<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>{…}<|tool_call_end|>`
"""

import re

from gateway.chat.reply.syntax.json_calls import read_json_arguments
from gateway.chat.reply.syntax.reader import Reader, Reading
from gateway.chat.reply.tool_format import CallBuilder, ToolFormat

ARGUMENTS_START = "<|tool_call_argument_begin|>"
NUMBER = re.compile(r":\d+$")


def read_call(reader: Reader, call: CallBuilder) -> Reading[None]:
    call_id = yield from reader.name()
    yield from reader.expect(ARGUMENTS_START)
    # Keep the model's call id: Kimi's chat template writes it as the only record of the tool name.
    call.start(NUMBER.sub("", call_id.removeprefix("functions.")), call_id)
    yield from read_json_arguments(reader, call.write)


TOOL_FORMAT = ToolFormat(
    read_call,
    openers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
    closers=("<|tool_call_end|>", "<|tool_calls_section_end|>"),
    inner_delimiters=(ARGUMENTS_START,),
)
