"""Finding tool calls in a streamed answer, for any model family's format."""

from collections.abc import Iterator

from gateway.chat.parts import Text, ToolCall
from gateway.chat.tool_use import ToolUse
from gateway.stream.events import Marker
from gateway.stream.scanner import Scanner


class ToolCallParser:
    """Splits one answer into text and tool calls, however it is cut into segments.

    A block of calls is held until it is complete, because a malformed one is returned as text. If
    the opener or closer is a special token, only its `Marker` opens or closes a block.
    """

    def __init__(self, tool_use: ToolUse) -> None:
        self._tool_use, self._format = tool_use, tool_use.format
        # The text of an unfinished tool-call block, or else text that may begin an opening
        # delimiter.
        self._held = ""
        # The delimiter that opened the current tool-call block, or None outside a block.
        self._opened_by: str | None = None
        # The position in `_held` of the last opener that came as a special token, or -1.
        self._last_opener_marker = -1
        # Whitespace is held back, and dropped if it turns out to be next to a tool call.
        self._whitespace = ""
        self._after_call = False
        self._may_start_bare = self._format.bare_start is not None
        self._restart_scanner()

    def feed(self, segment: str | Marker) -> Iterator[Text | ToolCall]:
        if isinstance(segment, Marker):
            yield from self._feed_marker(segment.spelling)
        else:
            yield from self._feed_text(segment)
        if self._opened_by is None:
            ready = len(self._held) - self._scanner.undecided
            text, self._held = self._held[:ready], self._held[ready:]
            yield from self._text(text)

    def flush(self, *, cut_short: bool) -> Iterator[Text | ToolCall]:
        """End the answer, and return what was still held.

        An open block may lack its closer, because callers often send the closer as a stop. If the
        answer was `cut_short` by the token limit or an error, such a block is returned as text.
        """
        if self._opened_by is None:
            yield from self._text(self._held)
        elif cut_short and self._format.closer:
            yield from self._text(self._opened_by + self._held)
        else:
            yield from self._block(self._opened_by, self._held, "")
        if self._whitespace and not self._after_call:
            yield Text(self._whitespace)

    @property
    def _awaited_delimiter(self) -> str | None:
        return self._format.opener if self._opened_by is None else self._format.closer

    def _restart_scanner(self) -> None:
        delimiter = self._awaited_delimiter
        in_text = delimiter not in self._tool_use.special_markers
        self._scanner = Scanner([tuple(map(ord, delimiter))] if delimiter and in_text else [])

    def _feed_marker(self, spelling: str) -> Iterator[Text | ToolCall]:
        self._may_start_bare = False
        if spelling == self._format.opener:
            self._last_opener_marker = len(self._held)
        self._held += spelling
        if spelling == self._awaited_delimiter:
            yield from self._on_delimiter(spelling)
        self._restart_scanner()

    def _feed_text(self, text: str) -> Iterator[Text | ToolCall]:
        if self._may_start_bare and (visible := text.lstrip()):
            self._may_start_bare = False
            if visible.startswith(self._format.bare_start or ""):
                self._opened_by = ""
                self._restart_scanner()
        while matches := self._scanner.feed(tuple(map(ord, text))):
            end = matches[0][0]
            self._held, text = self._held + text[:end], text[end:]
            yield from self._on_delimiter(self._awaited_delimiter or "")
            self._restart_scanner()
        self._held += text

    def _on_delimiter(self, delimiter: str) -> Iterator[Text | ToolCall]:
        """Start or finish a tool-call block, now that its `delimiter` has arrived."""
        before = self._held.removesuffix(delimiter)
        if self._opened_by is None:
            yield from self._text(before)
            self._held, self._opened_by, self._last_opener_marker = "", delimiter, -1
        elif not self._format.is_inside_value(before):
            yield from self._block(self._opened_by, before, delimiter)
            self._held, self._opened_by = "", None

    def _block(self, opener: str, body: str, closer: str) -> Iterator[Text | ToolCall]:
        """The calls in a finished block, or the block as text if it is malformed."""
        calls, rest = self._parse(body)
        if not calls and (again := self._last_opener_in(body)) >= 0:
            # A malformed call, or a mere mention of the opener, must not swallow a later call.
            yield from self._text(opener + body[:again])
            opener = self._format.opener or ""
            body = body[again + len(opener) :]
            calls, rest = self._parse(body)
        if calls:
            self._whitespace, self._after_call = "", True
            yield from calls
            yield from self._text(rest)
        else:
            yield from self._text(opener + body + closer)

    def _parse(self, body: str) -> tuple[list[ToolCall], str]:
        """A block's calls and the text after them. No calls if it is malformed or names no tool."""
        try:
            calls, rest = self._format.parse(body)
        except (ValueError, RecursionError):
            return [], ""
        return calls if all(call.name in self._tool_use.names for call in calls) else [], rest

    def _last_opener_in(self, body: str) -> int:
        opener = self._format.opener
        if opener in self._tool_use.special_markers:
            return self._last_opener_marker
        return body.rfind(opener) if opener else -1

    def _text(self, text: str) -> Iterator[Text]:
        if visible := text.rstrip():
            yield Text(self._whitespace + visible)
            self._whitespace, self._after_call = "", False
        self._whitespace += text[len(visible) :]
