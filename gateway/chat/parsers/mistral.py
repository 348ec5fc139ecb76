"""Mistral writes tool calls as `[TOOL_CALLS][{"name": …, "arguments": {…}}, …]`.

Its newer models write `[TOOL_CALLS]name[ARGS]{…}` for each call.
"""

import re
from contextlib import suppress

from gateway.chat.tool_format import (
    ParsedCalls,
    ToolFormat,
    call_from_json,
    parse_json_calls,
    read_json,
)

OPENER = "[TOOL_CALLS]"
NAME = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")


def parse(text: str) -> ParsedCalls:
    if named := NAME.match(text):
        arguments, rest = read_json(text[named.end() :])
        calls = [call_from_json({"name": named[1], "arguments": arguments})]
    else:
        calls, rest = parse_json_calls(text)
    if rest.lstrip().startswith(OPENER):
        # A malformed later call is returned as text, and the calls before it still count.
        with suppress(ValueError):
            more, rest = parse(rest.lstrip().removeprefix(OPENER))
            calls += more
    return calls, rest


TOOL_FORMAT = ToolFormat(parse, opener=OPENER, inner_markers=("[ARGS]", "[CALL_ID]"))
