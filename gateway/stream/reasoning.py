"""Separating a model's reasoning from its answer, because stops must match only in the answer."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from gateway.request import ReasoningTags, ThinkingMode
from gateway.stream.events import NO_ID
from gateway.stream.scanner import Scanner
from gateway.stream.text_buffer import TextBuffer
from gateway.tokenizer import Tokenizer


class Piece(NamedTuple):
    """A token's id and bytes, as passed through the reasoning splitter to the stop matcher."""

    token_id: int
    data: bytes
    may_stop: bool  # Whether this token may complete a stop: false before min_new_tokens.


class ReasoningSplitter(ABC):
    """Splits a model's output into reasoning, which it buffers, and answer, which it returns."""

    def __init__(self, mode: ThinkingMode) -> None:
        self.is_in_reasoning = mode == "open"
        # Whether a reasoning block has been closed, or the answer has started without one.
        self.is_past_reasoning = mode in ("closed", "answering")
        # Whether the latest token was at least partly reasoning, or one of its tags.
        self.last_was_reasoning = False
        self._reasoning = TextBuffer()
        self._released = ""

    @abstractmethod
    def awaits_tag(self, data: bytes) -> bool:
        """Whether a special token's bytes are all or part of a reasoning tag that may yet come."""

    @abstractmethod
    def split(self, piece: Piece) -> list[Piece]:
        """Take one token's bytes, and return the bytes now known to be answer and not reasoning."""

    @abstractmethod
    def flush(self) -> list[Piece]:
        """End the output, and return held-back answer text that only resembled a reasoning tag."""

    @abstractmethod
    def ending_tags(self) -> tuple[bytes, ...] | None:
        """The tags that would end the current run of reasoning or of answer.

        Text that starts none of them may bypass the splitter. None if no text may, because some is
        held back, or because the next token decides what comes.
        """

    def take_reasoning(self) -> str:
        """The reasoning text that has been released since the last call."""
        released, self._released = self._released, ""
        return released


class TagSplitter(ReasoningSplitter):
    """Splits off the text between a pair of reasoning tags.

    Tags count only until the answer starts, since it may mention them. But an opening tag that
    starts with a special token counts anywhere. A tag that repeats the one before is dropped.
    """

    def __init__(self, tokenizer: Tokenizer, tags: ReasoningTags, mode: ThinkingMode) -> None:
        super().__init__(mode)
        # A model may leave out the line break at the end of a tag, so it is read apart.
        self._open, self._close = tags.open.rstrip().encode(), tags.close.encode()
        self._open_end, self._to_skip = tags.open.encode().removeprefix(self._open), b""
        special = tokenizer.special_by_piece
        starts = (self._open[:size] for size in range(len(self._open), 0, -1))
        self._special_start = next((start for start in starts if start in special), b"")
        self._special_id = special.get(self._special_start)
        # In the state "at_tag" a reasoning tag may come next: only whitespace has followed the
        # start of the output or the last tag.
        self._state: Literal["at_tag", "reasoning", "answer"] = "at_tag"
        # The tokens held back as a possible reasoning tag, and their text less leading whitespace.
        self._held: list[Piece] = []
        self._held_text = b""
        self._has_answer = mode == "answering"
        self._close_scanner = Scanner([self._close])

    def awaits_tag(self, data: bytes) -> bool:
        is_part = data in self._open or data in self._close
        return data == self._special_start or (is_part and self._state != "answer")

    def ending_tags(self) -> tuple[bytes, ...] | None:
        if self._state == "at_tag" or not self._reasoning.is_empty:
            return None
        return (self._close,) if self._state == "reasoning" else ()

    def split(self, piece: Piece) -> list[Piece]:
        self.last_was_reasoning = self.is_in_reasoning
        if self._state == "answer":
            return self._add_answer(piece)
        if self._state == "reasoning":
            piece = self._add_reasoning(piece)
        # Pass on a token that has no text at once, because its id may be a stop token id.
        elif not (piece.data or self._held or self.is_in_reasoning):
            return [piece]
        while self._state == "at_tag" and (piece.data or self._held):
            piece = self._look_for_tag(piece)
            if not piece.data:
                break
        return self._take_answer()

    def flush(self) -> list[Piece]:
        held, self._held = self._held, []
        if self.is_in_reasoning:
            self._reasoning.add(b"".join(piece.data for piece in held))
            held = []
        self._released += self._reasoning.flush()[0]
        return held

    def _take_answer(self) -> list[Piece]:
        if self._state != "answer":
            return []
        *held, last = self.flush()
        self._has_answer = True
        return held + self._add_answer(last, searched_from=1)

    def _add_answer(self, piece: Piece, searched_from: int = 0) -> list[Piece]:
        """Pass a token on as answer, up to any special token that opens the reasoning again."""
        may_open = self._special_start and piece.token_id in (self._special_id, NO_ID)
        if not may_open or (start := piece.data.find(self._special_start, searched_from)) < 0:
            return [piece]
        self._state, self._held_text = "at_tag", b""
        before = [piece._replace(data=piece.data[:start])] if start else []
        return before + self.split(piece._replace(data=piece.data[start:]))

    def _look_for_tag(self, piece: Piece) -> Piece:
        """Hold a token's bytes back until they prove to be a reasoning tag or not.

        Returns the bytes after the tag, which are still to be read.
        """
        if self.is_past_reasoning and not (self.is_in_reasoning or self._held or self._has_answer):
            # Drop the blank line after the reasoning, where a stop of "\n\n" would match.
            piece = piece._replace(data=piece.data.lstrip())
            if not piece.data:
                return piece
        if piece.data and self._to_skip:
            piece, self._to_skip = piece._replace(data=piece.data.removeprefix(self._to_skip)), b""
        self._held.append(piece)
        text = self._held_text = (self._held_text + piece.data).lstrip()
        if self._special_start not in (b"", self._open) and text.startswith(
            self._special_start * 2
        ):
            self._held, self._held_text = [], b""  # The model has doubled the tag's special token.
            return piece._replace(data=text.removeprefix(self._special_start))
        # Inside reasoning, `_close_scanner` finds the closing tag, keeping the whitespace before.
        tags = [self._open] if self.is_in_reasoning else [self._open, self._close]
        if tag := next(filter(text.startswith, tags), None):
            self._held, self._held_text = [], b""
            self.is_in_reasoning, self.last_was_reasoning = tag == self._open, True
            self.is_past_reasoning |= tag == self._close
            self._to_skip = self._open_end if self.is_in_reasoning else b""
            return piece._replace(data=text.removeprefix(tag))
        if any(tag.startswith(text) for tag in tags):
            return piece._replace(data=b"")
        if not self.is_in_reasoning:
            self._state, self.is_past_reasoning = "answer", True
            return piece._replace(data=b"")
        data = b"".join(held.data for held in self._held)
        self._state, self._held, self._held_text = "reasoning", [], b""
        return self._add_reasoning(piece._replace(data=data))

    def _add_reasoning(self, piece: Piece) -> Piece:
        """Add a token's bytes to the reasoning. Returns any that follow the closing tag."""
        if not (closing_tags := self._close_scanner.feed(piece.data, first=True)):
            self._reasoning.add(piece.data)
            self._released += self._reasoning.release(hold=self._close_scanner.undecided)[0]
            return Piece(piece.token_id, b"", piece.may_stop)
        end = closing_tags[0][0]
        self._reasoning.add(piece.data[:end])
        self._released += self._reasoning.flush(drop=len(self._close))[0]
        self._reasoning, self._close_scanner = TextBuffer(), Scanner([self._close])
        self._state, self.is_in_reasoning, self.is_past_reasoning = "at_tag", False, True
        return piece._replace(data=piece.data[end:])
