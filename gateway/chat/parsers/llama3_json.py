"""Llama 3 writes each tool call as `{"name": …, "parameters": {…}}`, with `;` between calls.

The calls either start the reply or follow `<|python_tag|>`.
"""

from gateway.chat.tool_format import ParsedCalls, ToolFormat, call_from_json, read_json

TAG = "<|python_tag|>"


def parse(text: str) -> ParsedCalls:
    value, rest = read_json(text)
    calls = [call_from_json(value)]
    while (more := rest.lstrip(" \n;,").removeprefix(TAG).lstrip()).startswith("{"):
        value, rest = read_json(more)
        calls.append(call_from_json(value))
    return calls, rest if more else ""


TOOL_FORMAT = ToolFormat(parse, opener=TAG, bare_start="{")
