"""The rules of a stream, which docs/stops.md spells out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gateway.request import FinishReason, Ids, Rules
from gateway.stream.counting import TokenCount
from gateway.stream.events import NO_ID, Finish, Next, Step, Stop, StopOverrun, Token
from gateway.stream.stops import Match, Stops, could_start_in
from gateway.stream.text import Text
from gateway.tokenizer import Tokenizer


class _Last(NamedTuple):
    """The token that ends the stream, kept until we know whether the backend ends too."""

    token: Token
    finish: Finish
    told_stop: Stop | None = None  # The stop to name, if the backend had to end here.


class Stream:
    """One generation. Send the backend `end_id` and `stop_words`, and `feed` it each response."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], rules: Rules) -> None:
        self._tokenizer, self._rules = tokenizer, rules
        self._stops, self._text = Stops(tokenizer, rules), Text()
        self._end_ids = () if rules.ignore_eos else tokenizer.end_ids
        self._prompt_ids = tuple(prompt_ids)
        self._ids: list[int] = []
        self._count = TokenCount(tokenizer)
        self._last: _Last | None = None
        self._ended = False
        self.prompt_tokens = len(prompt_ids)
        self.end_id = self._end_ids[0] if self._end_ids else None
        self._choose_what_to_tell(self._prompt_ids)

    @property
    def generated_tokens(self) -> int:
        return len(self._ids) or self._count.total

    def feed(
        self,
        token_ids: Sequence[int],
        *,
        logprobs: Sequence[float] | None = None,
        final: bool = False,
        whole: bool = False,
    ) -> Step:
        """Take one response. A `whole` one is the only one, from a model that does not stream."""
        if self._ended:
            raise RuntimeError("This stream has ended.")
        if self._tokenizer.fault:
            raise ValueError(self._tokenizer.fault)
        final = final or whole
        tokens: list[Token] = []
        taken = 0
        while self._last is None and taken < len(token_ids):
            outcome = self._take(token_ids[taken], logprobs[taken] if logprobs else None)
            taken += 1
            if isinstance(outcome, Token):
                tokens.append(outcome)
            else:
                self._last = outcome
        if self._last is None:
            if not final:
                return Step(tokens)
            # EOS is never sent, so a lone last id means that the backend met a limit of its own.
            if len(tokens) == 1 and not whole:
                self._last = self._cut_short(tokens.pop())
            else:
                self._last = self._end_of_text(next(iter(self._tokenizer.end_ids), NO_ID), None)
        return self._conclude(self._last, tokens, token_ids[taken:], final)

    def feed_text(
        self,
        text: bytes,
        *,
        tokens: int | None = None,
        final: bool = False,
        reason: FinishReason | None = None,
    ) -> Step:
        """Take the new text of a backend that gives no ids, with its count and reason if it has."""
        rules, stops, count = self._rules, self._stops, self._count
        total = count.after(text, tokens)
        if total > rules.max_new_tokens:
            text, total, reason = (
                count.head(text, rules.max_new_tokens),
                rules.max_new_tokens,
                "length",
            )
        early = text if total <= rules.min_new_tokens else b""
        if count.total < rules.min_new_tokens < total:
            early = count.head(text, rules.min_new_tokens)
        self._text.add(text)
        stops.advance(NO_ID, early)
        match = stops.advance(NO_ID, text[len(early) :])
        if match and match.end < stops.size:
            total = min(total, count.after(text[: match.end - stops.size], None))
        count.add(text, tokens, total)

        if match:
            released, finish = self._cut_at(match), self._finish("stop_sequence", match.stop)
        elif final or reason or total == rules.max_new_tokens:
            reason = reason or ("length" if total == rules.max_new_tokens else "eos_token")
            released, finish = self._text.flush(), self._finish(reason)
        else:
            return Step([Token(NO_ID, self._release())])
        return Step([Token(NO_ID, released)], Next.DONE if final else Next.CANCEL, finish)

    def resume(self) -> tuple[Ids, Rules]:
        """The prompt and rules with which another backend goes on. `stop_words` changes to suit."""
        prompt_ids, rules, done = (*self._prompt_ids, *self._ids), self._rules, len(self._ids)
        self._choose_what_to_tell(prompt_ids)
        most, least = rules.max_new_tokens - done, max(rules.min_new_tokens - done, 0)
        return prompt_ids, replace(rules, max_new_tokens=most, min_new_tokens=least)

    def abort(self) -> list[Token]:
        """End a stream whose backend has failed. Any held text comes in a token of id -1."""
        self._ended = True
        text = self._last.token.text if self._last else self._text.flush()
        return [Token(NO_ID, text)] if text else []

    def _choose_what_to_tell(self, prompt_ids: Ids) -> None:
        def is_safe(sequence: Ids) -> bool:
            # The backend's minimum does not hold a stop word back.
            return not (self._rules.min_new_tokens or could_start_in(prompt_ids, sequence))

        sequences = self._stops.sequences + [(end_id,) for end_id in self._end_ids[1:]]
        self.stop_words: list[Ids] = list(filter(is_safe, dict.fromkeys(sequences)))
        self.stop_strings = [text for text, ids in self._stops.encodings.items() if is_safe(ids)]

    def _take(self, token_id: int, logprob: float | None) -> Token | _Last:
        rules, stops = self._rules, self._stops
        if token_id == self.end_id:  # Old releases send it.
            return self._end_of_text(token_id, logprob)
        self._ids.append(token_id)
        may_match = len(self._ids) > rules.min_new_tokens
        is_end = may_match and token_id in self._end_ids
        is_silent = rules.skip_special_tokens and token_id in self._tokenizer.special_ids
        piece = b"" if is_end or is_silent else self._tokenizer.piece(token_id)
        self._text.add(piece)
        match = stops.advance(token_id, piece)

        if is_end and (match is None or match.start == match.end):
            told_stop = (token_id,) if self._at_stop_word() else None
            self._ids.pop()
            return self._end_of_text(token_id, logprob)._replace(told_stop=told_stop)
        if match and may_match:
            token = self._token(token_id, self._cut_at(match), logprob)
            finish = self._finish("stop_sequence", match.stop)
            return _Last(token, finish, match.stop if self._at_stop_word() else None)
        if len(self._ids) == rules.max_new_tokens:
            return _Last(self._token(token_id, self._text.flush(), logprob), self._finish("length"))
        return self._token(token_id, self._release(), logprob)

    def _release(self) -> str:
        # A stop that stays in the text is sent either way, so nothing need wait for it.
        return self._text.release(
            hold=0 if self._rules.include_stop else self._stops.undecided_bytes()
        )

    def _cut_at(self, match: Match) -> str:
        cut = match.end if self._rules.include_stop else match.start
        return self._text.flush(drop=self._stops.size - cut)

    def _conclude(self, last: _Last, tokens: list[Token], rest: Sequence[int], final: bool) -> Step:
        ending: Finish | StopOverrun = last.finish
        if last.told_stop is not None:
            if rest and rest[0] != self.end_id:
                ending = StopOverrun(last.told_stop, rest, last.finish)
            elif not (rest or final):
                return Step(tokens, Next.WAIT)
        self._ended = True
        return Step([*tokens, last.token], Next.DONE if final else Next.CANCEL, ending)

    def _end_of_text(self, token_id: int, logprob: float | None) -> _Last:
        text = self._text.flush()
        return _Last(Token(token_id, text, logprob, special=not text), self._finish("eos_token"))

    def _cut_short(self, last: Token) -> _Last:
        token = self._token(last.id, last.text + self._text.flush(), last.logprob)
        return _Last(token, self._finish("length"))

    def _at_stop_word(self) -> bool:
        return any(tuple(self._ids[-len(word) :]) == word for word in self.stop_words)

    def _token(self, token_id: int, text: str, logprob: float | None) -> Token:
        return Token(token_id, text, logprob, not text and token_id in self._tokenizer.special_ids)

    def _finish(self, reason: FinishReason, stop: Stop | None = None) -> Finish:
        return Finish(
            reason, self._text.released(), self.generated_tokens, stop, self.prompt_tokens
        )
