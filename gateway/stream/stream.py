"""The rules of a stream, which docs/stops.md spells out."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gateway.request import FinishReason, Ids, Rules
from gateway.stream.counting import TokenCount
from gateway.stream.detokenizer import Detokenizer
from gateway.stream.events import NO_ID, Finish, Next, Step, Stop, StopOverrun, Token
from gateway.stream.reasoning import CLOSE
from gateway.stream.stops import could_start_in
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
        self._transcript = Detokenizer(tokenizer, rules)
        own_end_id = () if rules.end_id is None else (rules.end_id,)
        self._end_ids = () if rules.ignore_eos else own_end_id + tokenizer.end_ids
        self._prompt_ids = tuple(prompt_ids)
        self._ids = array("q")
        self._count = TokenCount(tokenizer)
        self._last: _Last | None = None
        self._reasoning_tokens = 0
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
                self._last = self._end_of_text(
                    next(iter(self._end_ids or self._tokenizer.end_ids), NO_ID), None
                )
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
        text = self._transcript.without_silent_tokens(text)
        transcript, count, limit = self._transcript, self._count, self._rules.max_new_tokens
        total, least = count.after(text, tokens), self._rules.min_new_tokens
        if total > limit:
            text, total, reason = count.head(text, limit), limit, "length"
        early = text if total <= least else count.head(text, least) if count.total < least else b""
        if early:
            transcript.add(NO_ID, early)
        match = transcript.add(NO_ID, text[len(early) :])
        if match and (beyond := transcript.stops.size - match.end):
            total = min(total, count.after(text[:-beyond], None))
        if transcript.in_thought:
            thought, closing, answer = text.partition(CLOSE)
            self._reasoning_tokens = (
                min(total, count.after(thought + closing, None)) if answer else total
            )
        count.add(text, tokens, total)

        if not (match or final or reason or total == limit):
            return Step([transcript.release(NO_ID)])
        token = transcript.close(NO_ID, match=match)
        reason = (
            "stop_sequence" if match else reason or ("length" if total == limit else "eos_token")
        )
        finish = self._finish(reason, match.stop if match else None)
        return Step([token], Next.DONE if final else Next.CANCEL, finish)

    def resume(self) -> tuple[Ids, Rules]:
        """The prompt and rules with which another backend goes on. `stop_words` changes to suit."""
        prompt_ids, rules, done = (*self._prompt_ids, *self._ids), self._rules, len(self._ids)
        self._choose_what_to_tell(prompt_ids)
        most, least = rules.max_new_tokens - done, max(rules.min_new_tokens - done, 0)
        return prompt_ids, replace(rules, max_new_tokens=most, min_new_tokens=least)

    def abort(self) -> list[Token]:
        """End a stream whose backend has failed. Any held text comes in a token of id -1."""
        self._ended = True
        held = replace(self._last.token, id=NO_ID) if self._last else self._transcript.close(NO_ID)
        return [held] if held.text or held.reasoning else []

    def _choose_what_to_tell(self, prompt_ids: Ids) -> None:
        def is_safe(sequence: Ids) -> bool:
            # The backend's minimum does not hold a stop word back.
            return not (self._rules.min_new_tokens or could_start_in(prompt_ids, sequence))

        # Nor would the backend wait for the thinking to end.
        stops, may_think = self._transcript.stops, self._rules.thinking
        sequences = ([] if may_think else stops.sequences) + [(i,) for i in self._end_ids[1:]]
        self.stop_words: list[Ids] = list(filter(is_safe, dict.fromkeys(sequences)))
        self.stop_strings = [
            s for s, ids in stops.encodings.items() if is_safe(ids) and not may_think
        ]

    def _take(self, token_id: int, logprob: float | None) -> Token | _Last:
        rules, transcript = self._rules, self._transcript
        if token_id == self.end_id:  # Old releases send it.
            return self._end_of_text(token_id, logprob)
        self._ids.append(token_id)
        may_match = len(self._ids) > rules.min_new_tokens
        is_end = may_match and token_id in self._end_ids
        match = transcript.add(token_id, b"" if is_end else transcript.piece(token_id))

        if is_end and (match is None or match.start == match.end):
            told_stop = (token_id,) if self._at_stop_word() else None
            self._ids.pop()
            return self._end_of_text(token_id, logprob)._replace(told_stop=told_stop)
        if rules.thinking and transcript.in_thought:
            self._reasoning_tokens = len(self._ids)
        if match and may_match:
            token = transcript.close(token_id, logprob, match)
            finish = self._finish("stop_sequence", match.stop)
            return _Last(token, finish, match.stop if self._at_stop_word() else None)
        if len(self._ids) == rules.max_new_tokens:
            return _Last(transcript.close(token_id, logprob), self._finish("length"))
        return transcript.release(token_id, logprob)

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
        token = self._transcript.close(token_id, logprob)
        return _Last(replace(token, special=not token.text), self._finish("eos_token"))

    def _cut_short(self, last: Token) -> _Last:
        held = self._transcript.close(last.id, last.logprob)
        text, reasoning = last.text + held.text, last.reasoning + held.reasoning
        token = Token(last.id, text, last.logprob, held.special and not text, reasoning)
        return _Last(token, self._finish("length"))

    def _at_stop_word(self) -> bool:
        return any(tuple(self._ids[-len(word) :]) == word for word in self.stop_words)

    def _finish(self, reason: FinishReason, stop: Stop | None = None) -> Finish:
        text, generated = self._transcript.whole_text(), self.generated_tokens
        return Finish(reason, text, generated, stop, self.prompt_tokens, self._reasoning_tokens)
