"""Turning one generation's tokens into the typed parts of a chat reply."""

from collections.abc import Iterable

from gateway.chat.parts import Part, Reasoning, Text, ToolCall
from gateway.chat.tool_parser import ToolCallParser
from gateway.chat.tool_use import ToolUse
from gateway.errors import GatewayError
from gateway.stream import Finish, Token


class OutputParser:
    """Reads one chat reply. Pass each token to `feed`, and then the stream's ending to `flush`."""

    def __init__(self, tool_use: ToolUse | None) -> None:
        self._tool_parser = ToolCallParser(tool_use) if tool_use else None
        self._parallel = bool(tool_use and tool_use.parallel)
        self.has_tool_calls = False

    def feed(self, token: Token) -> list[Part]:
        parts: list[Part] = [Reasoning(token.reasoning)] if token.reasoning else []
        if self._tool_parser:
            for segment in token.segments():
                parts += self._without_extra_calls(self._tool_parser.feed(segment))
        elif token.text:
            parts.append(Text(token.text))
        return parts

    def flush(self, ending: Finish | GatewayError) -> list[Part]:
        if self._tool_parser is None:
            return []
        cut_short = isinstance(ending, GatewayError) or ending.reason == "length"
        return self._without_extra_calls(self._tool_parser.flush(cut_short=cut_short))

    def _without_extra_calls(self, parts: Iterable[Part]) -> list[Part]:
        """Drop every tool call after the reply's first, if parallel calls are turned off."""
        kept = []
        for part in parts:
            if isinstance(part, ToolCall):
                if self.has_tool_calls and not self._parallel:
                    continue
                self.has_tool_calls = True
            kept.append(part)
        return kept
