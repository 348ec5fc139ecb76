"""Mistral: `[TOOL_CALLS][{"name": …, "arguments": {…}}]`, or later `[TOOL_CALLS]name[ARGS]{…}`."""

import re
from contextlib import suppress

from gateway.tools.calls import Format, Parsed, call_of, first_json, listed_calls

OPENER = "[TOOL_CALLS]"
NAME = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")


def parse(text: str) -> Parsed:
    if named := NAME.match(text):
        arguments, rest = first_json(text[named.end() :])
        calls = [call_of({"name": named[1], "arguments": arguments})]
    else:
        calls, rest = listed_calls(text)
    if rest.lstrip().startswith(OPENER):
        with suppress(ValueError):  # A later call that is broken is text, and spoils no other.
            more, rest = parse(rest.lstrip().removeprefix(OPENER))
            calls += more
    return calls, rest


FORMAT = Format(parse, opener=OPENER, inner_markers=("[ARGS]", "[CALL_ID]"))
