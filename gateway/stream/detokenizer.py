"""Turning one stream's tokens into text, reasoning and markers, and finding its stops."""

import re

from gateway.request import Rules
from gateway.stream.events import NO_ID, Marker, Token
from gateway.stream.markers import MarkerTable, symbols_of
from gateway.stream.reasoning import Piece, ReasoningSplitter, TagSplitter
from gateway.stream.scanner import possible_starts
from gateway.stream.separators import SeparatorFilter
from gateway.stream.stops import Match, StopMatcher
from gateway.stream.text_buffer import TextBuffer
from gateway.tokenizer import Tokenizer


class Detokenizer:
    """Decides what text each token releases. `Stream` decides when the generation ends.

    Bytes pass through the reasoning splitter, if there is one, and then go to both the stop
    matcher and the text buffer. The matcher says how much of the buffer must be held back.

    Most tokens are plain: whole characters that can start no stop or tag, and that come while
    nothing is held back. The splitter, matcher and buffer would pass such a token on unchanged, so
    `release_if_plain` skips them. Their byte offsets leave plain tokens out, and so stay in step.
    """

    def __init__(self, tokenizer: Tokenizer, rules: Rules) -> None:
        self._tokenizer, self._rules = tokenizer, rules
        self._splitter: ReasoningSplitter | None = None
        if rules.thinking and rules.reasoning_tags.splitter:
            self._splitter = rules.reasoning_tags.splitter(tokenizer, rules.thinking)
        elif rules.thinking:
            self._splitter = TagSplitter(tokenizer, rules.reasoning_tags, rules.thinking)
        self._markers = MarkerTable(tokenizer, rules.marked_ids) if rules.marked_ids else None
        self.stops = StopMatcher(tokenizer, rules, self._markers)
        self._buffer = TextBuffer()
        self._answer_filter = SeparatorFilter(rules.separators) if rules.separators else None
        self._reasoning_filter = SeparatorFilter(rules.separators) if rules.separators else None
        self._has_input_ended = self._is_reasoning = False
        # What makes a token not plain: one of these ids, or a match of this regex in its bytes.
        # While the regex is None, no token is plain.
        self._watched_ids = self.stops.first_ids.union(rules.marked_ids)
        self._watched_bytes: re.Pattern[bytes] | None = None

    @property
    def last_was_reasoning(self) -> bool:
        return self._splitter is not None and self._splitter.last_was_reasoning

    @property
    def is_in_reasoning(self) -> bool:
        return self._splitter is not None and self._splitter.is_in_reasoning

    @property
    def is_past_reasoning(self) -> bool:
        return self._splitter is None or self._splitter.is_past_reasoning

    def bytes_of_special(self, token_id: int) -> bytes:
        """The bytes that a special token contributes, which are none if it is skipped."""
        data, rules = self._tokenizer.piece(token_id), self._rules
        is_needed = token_id in rules.marked_ids or (
            self._splitter and self._splitter.awaits_tag(data)
        )
        return data if is_needed or not rules.skip_special_tokens else b""

    def without_skipped_tokens(self, text: bytes) -> bytes:
        """A text-only backend's output, without the special tokens that should be skipped.

        To see tool-call markers in such a backend's text, the gateway has to ask it for all special
        tokens.
        """
        if (self._markers or self._rules.has_special_tags) and self._rules.skip_special_tokens:
            for spelling, token_id in self._tokenizer.special_by_piece.items():
                if spelling in text:
                    text = text.replace(spelling, self.bytes_of_special(token_id))
        return text

    def release_if_plain(self, token_id: int, logprob: float | None) -> Token | None:
        """What `add` and `release` would give for a plain token. None if the token is not plain."""
        watched, data = self._watched_bytes, self._tokenizer.piece(token_id)
        if watched is None or watched.search(data) or token_id in self._watched_ids:
            return None
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return None
        if self._is_reasoning:
            return Token(token_id, "", logprob, reasoning=text, is_reasoning=True)
        self._buffer.released += data
        return Token(token_id, text, logprob)

    def add(self, token_id: int, data: bytes, may_stop: bool) -> Match | None:
        """Add one token's bytes, and return the stop match that they complete, if any."""
        if self._splitter is None:
            return self._add_to_answer(token_id, data, may_stop)
        return self._add_pieces(self._splitter.split(Piece(token_id, data, may_stop)))

    def end_input(self) -> Match | None:
        """Mark the end of the output. Text held as a possible reasoning tag may contain a stop."""
        self._has_input_ended = True
        pieces = self._splitter.flush() if self._splitter else []
        if self._answer_filter:
            # Add an empty token, to flush the bytes held as a possible zero-width separator.
            pieces.append(Piece(NO_ID, b"", True))
        return self._add_pieces(pieces)

    def release(
        self, token_id: int, logprob: float | None = None, drop: int | None = None
    ) -> Token:
        """The `Token` to emit now, carrying all pending text that cannot be part of a stop.

        For a stream's last token, nothing is held back, and the last `drop` bytes are discarded.
        """
        if drop is None:
            # With include_stop the stop is sent anyway, so nothing needs to be held back.
            hold = 0 if self._rules.include_stop else self.stops.undecided_bytes
            text, markers = self._buffer.release(hold=hold)
        else:
            text, markers = self._buffer.flush(drop=drop)
        special = not text and token_id in self._tokenizer.special_ids
        token = Token(token_id, text, logprob, special, "", markers)
        if splitter := self._splitter:
            token.reasoning = splitter.take_reasoning()
            token.is_reasoning = splitter.last_was_reasoning
            if separators := self._reasoning_filter:
                final = self._has_input_ended or not splitter.is_in_reasoning
                token.reasoning = separators.feed(token.reasoning.encode(), final=final).decode()
        self._is_reasoning, self._watched_bytes = token.is_reasoning, self._bytes_to_watch()
        return token

    def release_all(self, token_id: int, logprob: float | None, match: Match | None) -> Token:
        """The stream's last token, with all the held text up to the stop, if one matched."""
        cut = 0 if self._rules.reasoning_only else self.stops.size
        if match:
            cut = match.end if self._rules.include_stop else match.start
        return self.release(token_id, logprob, drop=self.stops.size - cut)

    def whole_text(self) -> str:
        return self._buffer.released.decode()

    def _bytes_to_watch(self) -> re.Pattern[bytes] | None:
        if self._answer_filter or self.stops.has_partial_match or not self._buffer.is_empty:
            return None
        tags = self._splitter.ending_tags() if self._splitter else ()
        if tags is None or self._is_reasoning != self.is_in_reasoning:
            return None
        return possible_starts(tags if self._is_reasoning else tags + self.stops.first_bytes)

    def _add_pieces(self, pieces: list[Piece]) -> Match | None:
        matches = [self._add_to_answer(*self._as_answer(piece)) for piece in pieces]
        return next(filter(None, matches), None)

    def _as_answer(self, piece: Piece) -> Piece:
        """Skip a special token after all, if it was kept only as the possible start of a tag."""
        rules, token_id = self._rules, piece.token_id
        may_skip = rules.skip_special_tokens and token_id not in rules.marked_ids
        is_skipped = may_skip and token_id in self._tokenizer.special_ids
        return piece._replace(data=b"") if is_skipped else piece

    def _add_to_answer(self, token_id: int, data: bytes, may_stop: bool) -> Match | None:
        # If the backend gives token ids, only the special token itself is a tool-call marker, and
        # ordinary tokens with the same spelling stay text.
        if self._markers and (token_id == NO_ID or token_id in self._rules.marked_ids):
            segments = self._markers.split(data)
            for position, segment in enumerate(segments):
                if isinstance(segment, Marker):
                    self._buffer.add_marker(segment)
                    continue
                # Remove zero-width separators only after splitting at tool-call markers, so that an
                # escaped marker stays plain text.
                if self._answer_filter:
                    final = self._has_input_ended or position < len(segments) - 1
                    segments[position] = segment = self._answer_filter.feed(segment, final=final)
                self._buffer.add(segment)
            match = self.stops.advance(token_id, symbols_of(segments))
        else:
            if self._answer_filter:
                data = self._answer_filter.feed(data, final=self._has_input_ended)
            self._buffer.add(data)
            match = self.stops.advance(token_id, data)
        return match if may_stop else None
