"""Llama 3 writes each tool call as `{"name": …, "parameters": {…}}`, with `;` between calls.

The calls either start the reply or follow `<|python_tag|>`.
"""

from gateway.chat.reply.syntax.json_calls import read_json_call
from gateway.chat.reply.tool_format import ToolFormat

TOOL_FORMAT = ToolFormat(read_json_call, openers=("<|python_tag|>",), bare_start="{")
