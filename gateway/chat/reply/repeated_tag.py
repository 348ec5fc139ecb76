"""Dropping a closing reasoning tag that a model repeats after its prompt has ended in one.

The reasoning splitter does not run for such a prompt, so that the backend can be sent the stops.
"""

from dataclasses import replace

from gateway.stream.events import NO_ID, Token


class RepeatedTagFilter:
    """Drops a repeated `</think>` or the like from a reply's start, holding back a partial one."""

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._held: list[str] = []
        # The text in `_held`, less leading whitespace and closing reasoning tags.
        self._visible = ""
        self._has_dropped = self._is_done = False

    def feed(self, token: Token) -> Token:
        if self._is_done:
            return token
        if token.markers:
            held = self.flush().text
            markers = tuple((len(held) + position, marker) for position, marker in token.markers)
            return replace(token, text=held + token.text, markers=markers)
        self._held.append(token.text)
        self._visible = (self._visible + token.text).lstrip()
        while self._visible.startswith(self._tag):
            self._visible, self._has_dropped = self._visible.removeprefix(self._tag).lstrip(), True
        return replace(token, text="" if self._tag.startswith(self._visible) else self.flush().text)

    def flush(self) -> Token:
        text = self._visible if self._has_dropped else "".join(self._held)
        self._held, self._visible, self._is_done = [], "", True
        return Token(NO_ID, text)
