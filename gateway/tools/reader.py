"""Parts a reply's text into content and calls, however it is cut into pieces."""

import re
from collections.abc import Collection, Iterator, Mapping

from gateway.stream.scanner import Scanner
from gateway.tools.calls import Format, ToolCall

ESCAPES = re.compile(r"\\.", re.DOTALL)


class Reader:
    """A call comes out only whole, because until then it may turn out to be text."""

    def __init__(self, form: Format, names: Collection[str], marks: Mapping[str, str]) -> None:
        """`marks` has the character that stands in the text for each marker that is special."""
        self._form, self._names = form, names
        self._unmarked = {ord(mark): marker for marker, mark in marks.items()}
        self._opener = marks.get(form.opener or "", form.opener or "")
        self._closer = marks.get(form.closer or "", form.closer or "")
        self._scanner = _scanner(self._opener)
        self._held = self._blank = ""
        self._opened_by: str | None = None  # None outside a call.
        self._at_start, self._after_call = form.bare_start is not None, False

    def feed(self, text: str) -> Iterator[str | ToolCall]:
        if self._at_start and (visible := text.lstrip()):
            self._at_start = False
            if visible.startswith(self._form.bare_start or ""):
                self._opened_by, self._scanner = "", _scanner(self._closer)
        while matches := self._scanner.feed(tuple(map(ord, text))):
            end = matches[0][0]
            self._held, text = self._held + text[:end], text[end:]
            yield from self._open() if self._opened_by is None else self._close()
            self._scanner = _scanner(self._opener if self._opened_by is None else self._closer)
        self._held += text
        if self._opened_by is None:
            ready = len(self._held) - self._scanner.undecided
            content, self._held = self._held[:ready], self._held[ready:]
            yield from self._content(content)

    def flush(self, *, cut_short: bool) -> Iterator[str | ToolCall]:
        """A call may lack its closer, which callers often give as a stop; but not if cut short."""
        if self._opened_by is None:
            yield from self._content(self._held)
        elif cut_short and self._closer:
            yield from self._content(self._opened_by + self._held)
        else:
            yield from self._calls(self._held, "")
        if self._blank and not self._after_call:
            yield self._blank

    def _open(self) -> Iterator[str]:
        content, self._held = self._held.removesuffix(self._opener), ""
        self._opened_by = self._opener
        return self._content(content)

    def _close(self) -> Iterator[str | ToolCall]:
        # After an odd number of quotes, the closer is inside an argument.
        if ESCAPES.sub("", self._held).count('"') % 2 == 0:
            yield from self._calls(self._held.removesuffix(self._closer), self._closer)
            self._held, self._opened_by = "", None

    def _calls(self, body: str, closer: str) -> Iterator[str | ToolCall]:
        try:
            calls, rest = self._form.parse(body.translate(self._unmarked))
        except (ValueError, RecursionError):
            calls, rest = [], ""
        if calls and all(call.name in self._names for call in calls):
            self._blank, self._after_call = "", True
            yield from calls
            yield from self._content(rest)
        else:
            # A broken call, or the mere mention of a tag, must not swallow a later good call.
            broken, opener, last = body.rpartition(self._opener) if self._opener else ("", "", "")
            if opener:
                yield from self._content(f"{self._opened_by}{broken}")
                self._opened_by = opener
                yield from self._calls(last, closer)
            else:
                yield from self._content(f"{self._opened_by}{body}{closer}")

    def _content(self, text: str) -> Iterator[str]:
        """White space waits, since that before and after calls is only their layout."""
        if visible := text.rstrip():
            yield (self._blank + visible).translate(self._unmarked)
            self._blank, self._after_call = "", False
        self._blank += text[len(visible) :]


def _scanner(marker: str) -> Scanner[tuple[int, ...]]:
    return Scanner([tuple(map(ord, marker))])
