"""The rules of one stream: backend responses go in, and text and exactly one ending come out.

Each token id is turned into bytes, which the `Detokenizer` sorts into reasoning and answer and
searches for stops. Sent text cannot be taken back, so the `Token` that comes out carries only the
text that can no longer be part of a stop, or of an unfinished character. The rest is held back.

A stream is in one of three states:

- Running (`_end` is None). It leaves this state at the first of these: an end id, a stop, the token
  limit, or the backend's last response. `_end` then has the last token and the `Finish`.
- Waiting (`_end` is set). If the output ends in a stop word that the backend was sent, the ending
  is kept until the backend's next response shows that it has ended too. Any further token there is
  a `StopOverrun`. At any other ending there is nothing to wait for.
- Ended (`_has_ended`). The ending has been returned, or `abort` has released the held text.

docs/stops.md lists the rules, with examples.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gateway.request import FinishReason, Ids, Rules, TopLogprobs
from gateway.stream.counting import TokenCounter
from gateway.stream.detokenizer import Detokenizer
from gateway.stream.events import NO_ID, Finish, Next, Step, Stop, StopOverrun, Token
from gateway.stream.stops import Match, could_start_in
from gateway.tokenizer import Tokenizer

HAS_ENDED = "This stream has ended, and takes no more responses."


class _End(NamedTuple):
    """A stream's last token and its `Finish`, withheld until the backend has ended too."""

    token: Token
    finish: Finish
    # The stop that ended the output, if it was also sent to the backend.
    stop_sent: Stop | None = None


class Stream:
    """Turns one generation's backend responses into text and exactly one finish or error.

    Send the backend `end_id` and `stop_words`, then pass each response to `feed`. For a backend
    that returns text and no token ids, send `stop_strings` and use `feed_text`.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int] | NDArray[Any], rules: Rules
    ) -> None:
        self._tokenizer, self._rules = tokenizer, rules
        self._detokenizer = Detokenizer(tokenizer, rules)
        own_end_id = () if rules.end_id is None else (rules.end_id,)
        self._end_ids = () if rules.ignore_eos else own_end_id + tokenizer.end_ids
        # A prompt that is an `array` is not copied, so that the choices of one request share it.
        self._prompt_ids = prompt_ids if isinstance(prompt_ids, array) else tuple(_flat(prompt_ids))
        self._ids = array("q")
        self._counter = TokenCounter(tokenizer)
        self._end: _End | None = None
        self._reasoning_tokens = 0
        self._has_ended = False
        self.prompt_tokens, self.generated_tokens = len(self._prompt_ids), 0
        self.end_id = self._end_ids[0] if self._end_ids else None
        self._choose_backend_stops(self._prompt_ids)

    def feed(
        self,
        token_ids: Sequence[int] | NDArray[Any],
        *,
        logprobs: Sequence[float] | NDArray[Any] | None = None,
        final: bool = False,
        whole: bool = False,
        reason: FinishReason | None = None,
        top_logprobs: Sequence[TopLogprobs] = (),
    ) -> Step:
        """Take the new token ids of one backend response, as a list or a numpy array.

        `final` marks the backend's last response, and `reason` is the backend's own finish reason
        if it gives one. `whole` marks the only response of a model that does not stream.
        """
        if self._has_ended:
            raise RuntimeError(HAS_ENDED)
        if self._tokenizer.decoding_error:
            raise ValueError(self._tokenizer.decoding_error)
        ids = token_ids if isinstance(token_ids, list) else _flat(token_ids)
        scores = () if logprobs is None else _flat(logprobs)
        final = final or whole
        tokens: list[Token] = []
        taken = 0
        while self._end is None and taken < len(ids):
            outcome = self._add_token(ids[taken], scores[taken] if scores else None)
            if isinstance(outcome, Token):
                tokens.append(token := outcome)
            else:
                self._end, token = outcome, outcome.token
            if top_logprobs:
                token.top_logprobs = top_logprobs[taken]
            taken += 1
        if self._end is None:
            if not final:
                return Step(tokens)
            # TensorRT-LLM gives no reason. It signals EOS by a last response with no ids, so a
            # last response with a single id means that it reached a length limit of its own.
            if reason == "length" or (reason is None and len(tokens) == 1 and not whole):
                self._end = self._end_at_backend_limit(tokens.pop() if tokens else Token(NO_ID, ""))
            else:
                eos_id = next(iter(self._end_ids or self._tokenizer.end_ids), NO_ID)
                self._end = self._end_at_eos(eos_id, None)
        return self._conclude(self._end, tokens, final, stray_ids=ids[taken:])

    def feed_text(
        self,
        text: bytes,
        *,
        tokens: int | None = None,
        final: bool = False,
        reason: FinishReason | None = None,
    ) -> Step:
        """Take the new text of one response from a backend that returns no token ids.

        `tokens` and `reason` are the backend's own token count and finish reason, if it has them.
        """
        if self._has_ended:
            raise RuntimeError(HAS_ENDED)
        counter, limit = self._counter, self._rules.max_new_tokens
        text = self._detokenizer.without_skipped_tokens(text)
        total = counter.total_after(text, tokens)
        if total > limit:
            text, total, reason = counter.prefix_up_to(text, limit), limit, "length"
        match = self._add_text(text, total)
        if match and (bytes_past_stop := self._detokenizer.stops.size - match.end):
            total = min(total, counter.total_after(text[:-bytes_past_stop], None))
        if self._detokenizer.last_was_reasoning:
            self._count_reasoning_in(text, total)
        if self._rules.reasoning_only and self._detokenizer.is_past_reasoning:
            reason = "stop_sequence"
        counter.add(text, tokens, total)
        self.generated_tokens = total

        if not (match or final or reason or total == limit):
            return Step([self._detokenizer.release(NO_ID)])
        reason = reason or ("length" if total == limit else "eos_token")
        return self._conclude(self._end_with(NO_ID, None, reason, match), [], final)

    def resume(self) -> tuple[Ids, Rules]:
        """The prompt and rules with which another backend can continue this generation.

        `stop_words` and `stop_strings` are updated to suit the longer prompt.
        """
        prompt_ids, rules, done = (*self._prompt_ids, *self._ids), self._rules, len(self._ids)
        self._choose_backend_stops(prompt_ids)
        most, least = rules.max_new_tokens - done, max(rules.min_new_tokens - done, 0)
        return prompt_ids, replace(rules, max_new_tokens=most, min_new_tokens=least)

    def abort(self) -> list[Token]:
        """End a stream whose backend has failed. Any held text is returned in a token of id -1."""
        if self._has_ended:
            return []
        self._has_ended = True
        held = replace((self._end or self._end_with(NO_ID, None, "length")).token, id=NO_ID)
        return [held] if held.text or held.reasoning or held.markers else []

    def _choose_backend_stops(self, prompt_ids: Sequence[int]) -> None:
        """Select the stops that the backend can be sent without ending the generation too early."""

        def is_safe(sequence: Ids) -> bool:
            # The backend obeys a stop word even before it has generated min_new_tokens.
            return not (self._rules.min_new_tokens or could_start_in(prompt_ids, sequence))

        stops = self._detokenizer.stops
        sequences, encodings = stops.sequences, stops.encodings
        if self._rules.thinking:
            # Send no stop words if the model may reason, because the backend would match them in
            # the reasoning.
            sequences, encodings = [], {}
        if self._rules.reasoning_only:
            tag = self._rules.reasoning_tags.close
            encodings = {tag: tuple(self._tokenizer.encode(tag))}
            sequences = [encodings[tag]]
        further_end_ids = [(token_id,) for token_id in self._end_ids[1:]]
        self.stop_words = list(filter(is_safe, dict.fromkeys([*sequences, *further_end_ids])))
        self.stop_strings = [text for text, ids in encodings.items() if is_safe(ids)]

    def _add_token(self, token_id: int, logprob: float | None) -> Token | _End:
        rules, detokenizer = self._rules, self._detokenizer
        # vLLM and old TensorRT-LLM releases include EOS in their output.
        if token_id == self.end_id:
            return self._end_at_eos(token_id, logprob)
        self._ids.append(token_id)
        self.generated_tokens += 1
        may_stop = self.generated_tokens > rules.min_new_tokens
        if may_stop and token_id in self._end_ids:
            match = detokenizer.add(token_id, b"", may_stop) or detokenizer.end_input()
            # An end id that is also listed as a stop id still finishes as the end of text.
            if match is None or match.start == match.end:
                stop_sent = (token_id,) if self._ends_in_stop_word() else None
                self.generated_tokens -= 1
                return self._end_at_eos(token_id, logprob)._replace(stop_sent=stop_sent)
        elif token_id in self._tokenizer.special_ids:
            match = detokenizer.add(token_id, detokenizer.bytes_of_special(token_id), may_stop)
        elif self.generated_tokens < rules.max_new_tokens and (
            plain := detokenizer.release_if_plain(token_id, logprob)
        ):
            if plain.is_reasoning:
                self._reasoning_tokens = self.generated_tokens
            return plain
        else:
            match = detokenizer.add(token_id, self._tokenizer.piece(token_id), may_stop)
        if rules.thinking and detokenizer.last_was_reasoning:
            self._reasoning_tokens = self.generated_tokens
        if match:
            end = self._end_with(token_id, logprob, "stop_sequence", match)
            return end._replace(stop_sent=match.stop) if self._ends_in_stop_word() else end
        if rules.reasoning_only and detokenizer.is_past_reasoning:
            return self._end_with(token_id, logprob, "stop_sequence")
        if self.generated_tokens == rules.max_new_tokens:
            return self._end_with(token_id, logprob, "length")
        return detokenizer.release(token_id, logprob)

    def _add_text(self, text: bytes, total: int) -> Match | None:
        """Add a text backend's new text. A stop within the first min_new_tokens is ignored."""
        least = self._rules.min_new_tokens
        if total <= least:
            return self._detokenizer.add(NO_ID, text, may_stop=False)
        if self._counter.total < least:
            early = self._counter.prefix_up_to(text, least)
            self._detokenizer.add(NO_ID, early, may_stop=False)
            text = text[len(early) :]
        return self._detokenizer.add(NO_ID, text, may_stop=True)

    def _count_reasoning_in(self, text: bytes, total: int) -> None:
        reasoning, closing_tag, answer = text.partition(self._rules.reasoning_tags.close.encode())
        if answer:
            total = min(total, self._counter.total_after(reasoning + closing_tag, None))
        self._reasoning_tokens = total

    def _ends_in_stop_word(self) -> bool:
        return any(tuple(self._ids[-len(word) :]) == word for word in self.stop_words)

    def _end_with(
        self, token_id: int, logprob: float | None, reason: FinishReason, match: Match | None = None
    ) -> _End:
        """Release all held text in a last token. A stop match takes precedence over `reason`."""
        match = match or self._detokenizer.end_input()
        token = self._detokenizer.release_all(token_id, logprob, match)
        finish = Finish(
            reason="stop_sequence" if match else reason,
            text=self._detokenizer.whole_text(),
            generated_tokens=self.generated_tokens,
            matched_stop=match.stop if match else None,
            prompt_tokens=self.prompt_tokens,
            reasoning_tokens=self._reasoning_tokens,
            ended_in_reasoning=self._detokenizer.is_in_reasoning,
        )
        return _End(token, finish)

    def _end_at_eos(self, token_id: int, logprob: float | None) -> _End:
        end = self._end_with(token_id, logprob, "eos_token")
        end.token.special = not end.token.text
        if end.finish.reason != "eos_token" or token_id == NO_ID:
            return end
        return end._replace(finish=replace(end.finish, end_id=token_id))

    def _end_at_backend_limit(self, last: Token) -> _End:
        """End with `length` on the backend's last token, adding any held text to it."""
        held, finish, _ = self._end_with(last.id, last.logprob, "length")
        last.markers += tuple((len(last.text) + at, marker) for at, marker in held.markers)
        last.text += held.text
        last.reasoning += held.reasoning
        last.special = held.special and not last.text
        return _End(last, finish)

    def _conclude(
        self, end: _End, tokens: list[Token], final: bool, stray_ids: Sequence[int] = ()
    ) -> Step:
        """The stream's last `Step`, or `Next.WAIT` until the backend has ended at its stop word."""
        ending: Finish | StopOverrun = end.finish
        if end.stop_sent is not None:
            if stray_ids and stray_ids[0] != self.end_id:
                ending = StopOverrun(end.stop_sent, stray_ids, end.finish)
            elif not (stray_ids or final):
                return Step(tokens, Next.WAIT)
        self._has_ended = True
        return Step([*tokens, end.token], Next.DONE if final else Next.CANCEL, ending)


def _flat(values: Sequence[Any] | NDArray[Any]) -> Sequence[Any]:
    """One sequence's values as Python numbers. tritonclient returns [batch, beam, token] arrays."""
    if not isinstance(values, np.ndarray):
        return values
    if values.ndim and values.size != values.shape[-1]:
        raise ValueError(f"A Stream follows one sequence, but the array has shape {values.shape}.")
    numbers: list[Any] = values.ravel().tolist()
    return numbers
