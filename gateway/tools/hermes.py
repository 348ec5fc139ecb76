"""Hermes and Qwen: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, once for each call."""

from gateway.tools.calls import Format, listed_calls

FORMAT = Format(listed_calls, opener="<tool_call>", closer="</tool_call>")
