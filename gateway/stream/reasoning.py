"""Parts a reasoning model's thinking from its answer. Only the answer can hold a stop."""

from typing import Literal

from gateway.stream.scanner import Scanner
from gateway.stream.text_buffer import Text

OPEN, CLOSE = b"<think>", b"</think>"


class Thinking:
    def __init__(self, *, is_open: bool) -> None:
        self._state: Literal["start", "thought", "gap", "answer"] = (
            "thought" if is_open else "start"
        )
        self._start = b""
        self._closing, self._thought = Scanner([CLOSE]), Text()
        self._released = ""
        self.in_thought = False  # Whether the last piece was, if only in part.

    @property
    def is_over(self) -> bool:
        return self._state == "answer"

    def answer_in(self, piece: bytes) -> bytes:
        """Takes the next bytes, and gives those that are now known to be the answer's."""
        self.in_thought = False
        if self._state == "start":
            piece = self._look_for_opening(piece)
        if self._state == "thought":
            piece = self._think(piece)
        if self._state == "gap" and (piece := piece.lstrip()):
            # The blank line after the tag is dropped, or a stop of "\n\n" would match at once.
            self._state = "answer"
        return piece

    def flush(self) -> bytes:
        """At the stream's end. It gives what looked like the start of a tag, and was the answer."""
        self._released += self._thought.flush()
        start, self._start = self._start, b""
        return start

    def take(self) -> str:
        """The thinking that has been released since the last call."""
        released, self._released = self._released, ""
        return released

    def _look_for_opening(self, piece: bytes) -> bytes:
        self._start += piece
        visible = self._start.lstrip()
        if len(visible) < len(OPEN) and OPEN.startswith(visible):
            return b""
        start, self._start = self._start, b""
        self._state = "thought" if visible.startswith(OPEN) else "answer"
        return visible[len(OPEN) :] if self._state == "thought" else start

    def _think(self, piece: bytes) -> bytes:
        self.in_thought = True
        closings = self._closing.feed(piece)
        end = closings[0][0] if closings else len(piece)
        self._thought.add(piece[:end])
        if closings:
            self._state = "gap"
            self._released += self._thought.flush(drop=len(CLOSE))
        else:
            self._released += self._thought.release(hold=self._closing.undecided)
        return piece[end:]
