"""Separating a model's reasoning from its answer, because stops must match only in the answer."""

from typing import Literal, NamedTuple

from gateway.request import ReasoningTags
from gateway.stream.scanner import Scanner
from gateway.stream.text_buffer import TextBuffer

State = Literal["undecided", "reasoning", "after_reasoning", "answer"]


class Piece(NamedTuple):
    """The bytes of one token, on their way to the stop matcher."""

    token_id: int
    data: bytes
    may_stop: bool  # Whether this token may complete a stop: false before min_new_tokens.


class ReasoningSplitter:
    """Keeps the text between a pair of reasoning tags, and passes the rest on as the answer.

    The opening tag counts only at the start of the output, after optional whitespace.
    """

    def __init__(self, tags: ReasoningTags, *, is_open: bool) -> None:
        self._open, self._close = tags.open.encode(), tags.close.encode()
        self.state: State = "reasoning" if is_open else "undecided"
        # Whether the latest token was at least partly inside the reasoning tags.
        self.last_was_reasoning = False
        # The output's first tokens, held while they could still be the opening reasoning tag.
        self._leading: list[Piece] = []
        self._leading_text = b""
        self._close_scanner, self._buffer = Scanner([self._close]), TextBuffer()
        self._released = ""

    def awaits_tag(self, data: bytes) -> bool:
        """Whether a special token is all or part of a reasoning tag that may still come."""
        return self.state != "answer" and (data in self._open or data in self._close)

    def split(self, piece: Piece) -> list[Piece]:
        """Take one token's bytes. Returns those now known to be answer and not reasoning."""
        self.last_was_reasoning = self.state == "reasoning"
        match self.state:
            case "undecided":
                return self._look_for_opening_tag(piece)
            case "reasoning":
                return self._add_reasoning(piece)
            case "after_reasoning" if piece.data:
                return self._skip_whitespace(piece)
        return [piece]

    def flush(self) -> list[Piece]:
        """End the output. Pieces that only looked like an opening tag are returned as answer."""
        self._released += self._buffer.flush()[0]
        leading, self._leading = self._leading, []
        return leading

    def take_reasoning(self) -> str:
        """The reasoning text that has been released since the last call."""
        released, self._released = self._released, ""
        return released

    def _look_for_opening_tag(self, piece: Piece) -> list[Piece]:
        # Pass on a leading token that has no text at once, because it may be a stop id.
        if not (piece.data or self._leading):
            return [piece]
        self._leading.append(piece)
        text = self._leading_text = (self._leading_text + piece.data).lstrip()
        if text.startswith(self._open):
            self.state, self._leading = "reasoning", []
            return self.split(piece._replace(data=text.removeprefix(self._open)))
        if self._open.startswith(text):
            return []
        self.state = "answer"
        return self.flush()

    def _add_reasoning(self, piece: Piece) -> list[Piece]:
        if not (closing_tags := self._close_scanner.feed(piece.data)):
            self._buffer.add(piece.data)
            self._released += self._buffer.release(hold=self._close_scanner.undecided)[0]
            return []
        end = closing_tags[0][0]
        self._buffer.add(piece.data[:end])
        self._released += self._buffer.flush(drop=len(self._close))[0]
        self.state = "after_reasoning"
        return self._skip_whitespace(piece._replace(data=piece.data[end:]))

    def _skip_whitespace(self, piece: Piece) -> list[Piece]:
        """Drop the blank line after the closing tag, where a stop of "\\n\\n" would match."""
        if not (data := piece.data.lstrip()):
            return []
        self.state = "answer"
        return [piece._replace(data=data)]
