"""The test that a `ToolFormat` must pass: it reads awkward calls back, and leaves no markup."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from gateway.chat.learning.calls import WriteCalls
from gateway.chat.reply.parts import Text, ToolCall
from gateway.chat.reply.tool_format import ToolFormat
from gateway.chat.reply.tool_parser import ToolCallParser
from gateway.chat.tool_use import ToolUse

AWKWARD = {
    "text": "a <b> {c} [1, 2], d=(é)\n  e",
    "code": "00731",
    "count": 12,
    "flag": True,
    "stops": [{"at": -1.5, "name": "x"}],
}
STOP = {"properties": {"at": {"type": "number"}, "name": {"type": "string"}}}
TYPES = {"text": "string", "code": "string", "count": "integer", "flag": "boolean"}
FIELDS = {key: {"type": kind} for key, kind in TYPES.items()} | {
    "stops": {"type": "array", "items": STOP}
}
SCHEMAS = {name: {"properties": FIELDS} for name in ("get_tide", "sea-log")}
BUSY = ToolCall("get_tide", json.dumps(AWKWARD), "probeid01")
IDLE = ToolCall("sea-log", "{}", "probeid02")
QUOTING = ToolCall("get_tide", json.dumps({"text": 'it\'s "so"'}), "probeid03")
PADDED, TRIMMED = (
    ToolCall("get_tide", json.dumps({"text": text}), "probeid04") for text in ("\na\n", "a")
)


def reads_back(tool_format: ToolFormat, write: WriteCalls, skipped: Collection[str]) -> bool:
    """`skipped` has the special tokens, which never reach a reply's text unless they are sought."""

    def is_read(*calls: ToolCall) -> bool:
        parts = _parts(tool_format, write(calls))
        left = "".join(part.text for part in parts if isinstance(part, Text))
        for token in skipped if left.strip() else ():
            left = left.replace(token, "")
        read = [part for part in parts if isinstance(part, ToolCall)]
        return not left.strip() and len(read) == len(calls) and all(map(_is_same, read, calls))

    several = (IDLE, BUSY)
    if not (is_read(BUSY) and is_read(IDLE)) or (write(several) and not is_read(*several)):
        return False
    # A line break at either end of a value must be kept, unless the template itself drops it.
    if write([PADDED]) != write([TRIMMED]) and not is_read(PADDED):
        return False
    # Some templates do not escape quotes. Such a call may come back as text, but never changed.
    is_text = not any(isinstance(part, ToolCall) for part in _parts(tool_format, write([QUOTING])))
    return is_text or is_read(QUOTING)


def _parts(tool_format: ToolFormat, text: str) -> Sequence[object]:
    parser = ToolCallParser(ToolUse(tool_format, SCHEMAS))
    return parser.feed(text) + parser.flush("complete")


def _is_same(read: ToolCall, written: ToolCall) -> bool:
    """Whether a call was read right. A template may have written any value as a string."""
    got: dict[str, Any] = json.loads(read.arguments)
    wanted = json.loads(written.arguments)
    is_each_same = (got.get(key) in (v, str(v), json.dumps(v)) for key, v in wanted.items())
    return read.name == written.name and len(got) == len(wanted) and all(is_each_same)
