"""Hermes and Qwen 2.5 and 3 write `<tool_call>{"name": …, "arguments": …}</tool_call>`."""

from gateway.chat.reply.syntax.json_calls import read_json_call
from gateway.chat.reply.tool_format import ToolFormat

TOOL_FORMAT = ToolFormat(read_json_call, openers=("<tool_call>",), closers=("</tool_call>",))
