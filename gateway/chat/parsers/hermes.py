"""Hermes and Qwen write each tool call as `<tool_call>{"name": …, "arguments": …}</tool_call>`."""

from gateway.chat.tool_format import ToolFormat, parse_json_calls

TOOL_FORMAT = ToolFormat(parse_json_calls, opener="<tool_call>", closer="</tool_call>")
