"""What a stream's bytes become: thinking, text to send, text to hold, and matches of its stops."""

from gateway.request import Rules, mark
from gateway.stream.events import NO_ID, Token
from gateway.stream.reasoning import CLOSE, OPEN, Thinking
from gateway.stream.stops import Match, Stops
from gateway.stream.text_buffer import Text
from gateway.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, rules: Rules) -> None:
        self._tokenizer, self._rules = tokenizer, rules
        self._thinking = Thinking(is_open=rules.thinking == "open") if rules.thinking else None
        self._marks = {tokenizer.piece(i): mark(n).encode() for n, i in enumerate(rules.marked_ids)}
        self.stops, self._text = Stops(tokenizer, rules, self._marked), Text()

    @property
    def in_thought(self) -> bool:
        return self._thinking is not None and self._thinking.in_thought

    def piece(self, token_id: int) -> bytes:
        """The bytes that a token adds."""
        piece = self._tokenizer.piece(token_id)
        if token_id in self._tokenizer.special_ids and self._rules.skip_special_tokens:
            is_tag = self._thinking and not self._thinking.is_over and piece in (OPEN, CLOSE)
            return piece if is_tag or piece in self._marks else b""
        return piece

    def without_silent_tokens(self, text: bytes) -> bytes:
        """A text backend that is asked for the marked special tokens gives the others too."""
        if self._marks and self._rules.skip_special_tokens:
            for piece, token_id in self._tokenizer.special_by_piece.items():
                if piece in text:
                    text = text.replace(piece, self.piece(token_id))
        return text

    def add(self, token_id: int, piece: bytes) -> Match | None:
        if self._thinking:
            piece = self._thinking.answer_in(piece)
            token_id = token_id if self._thinking.is_over else NO_ID
        if self._marks and (token_id == NO_ID or token_id in self._rules.marked_ids):
            piece = self._marked(piece)
        self._text.add(piece)
        return self.stops.advance(token_id, piece)

    def release(self, token_id: int, logprob: float | None = None) -> Token:
        # A stop that stays in the text is sent either way, so nothing need wait for it.
        hold = 0 if self._rules.include_stop else self.stops.undecided_bytes
        return self._token(token_id, self._text.release(hold=hold), logprob)

    def close(
        self, token_id: int, logprob: float | None = None, match: Match | None = None
    ) -> Token:
        """The last token, with all that was held, up to any stop."""
        if self._thinking and (unopened := self._thinking.flush()):
            self._text.add(unopened)
            match = self.stops.advance(NO_ID, unopened)
        cut = self.stops.size
        if match:
            cut = match.end if self._rules.include_stop else match.start
        return self._token(token_id, self._text.flush(drop=self.stops.size - cut), logprob)

    def whole_text(self) -> str:
        return self._text.released()

    def _marked(self, text: bytes) -> bytes:
        for marker, its_mark in self._marks.items():
            text = text.replace(marker, its_mark)
        return text

    def _token(self, token_id: int, text: str, logprob: float | None) -> Token:
        special = not text and token_id in self._tokenizer.special_ids
        return Token(
            token_id, text, logprob, special, self._thinking.take() if self._thinking else ""
        )
