"""The rules of a stream by brute force: slow, and plain enough to trust.

After each token, everything is worked out again from the whole output so far.
"""

import codecs
from dataclasses import dataclass, field

OPEN, CLOSE = b"<think>", b"</think>"


@dataclass
class Outcome:
    text: str
    ending: str
    generated_tokens: int
    released: list[str]  # All the text that has been sent after each token but the last.
    stops: tuple = (None,)  # The stops that may be named. Two can span the very same text.
    reasoning: str = ""
    reasoning_tokens: int = 0


@dataclass
class Split:
    """An output, divided into reasoning and answer."""

    answer: list = field(default_factory=list)  # Of (position from 1, token id, bytes).
    reasoning: bytes = b""
    reasoning_tokens: int = 0

    @property
    def ids(self):
        return [token_id for _, token_id, _ in self.answer]

    def data(self, tokens=None):
        return b"".join(data for *_, data in self.answer[:tokens])


@dataclass
class Scanned:
    is_open: bool
    reasoning: bytes = b""
    tag_end: int = 0  # Where the last tag ends.
    start: int = 0  # Where the answer starts, unless what is there becomes a tag.
    may_be_tag: bool = False


def scan(data, thinking):
    state = Scanned(is_open=thinking == "open")
    while True:
        rest = data[state.tag_end :]
        visible = rest.lstrip()
        tags = [OPEN] if state.is_open else [OPEN, CLOSE]
        if tag := next(filter(visible.startswith, tags), None):
            state.is_open, state.tag_end = tag == OPEN, len(data) - len(visible) + len(tag)
        elif state.is_open:
            thought, closed, after = rest.partition(CLOSE)
            state.reasoning += decoded(thought).encode()
            if not closed:
                return state
            state.is_open, state.tag_end = False, len(data) - len(after)
        else:
            state.start = len(data) - len(visible) if state.tag_end or thinking == "closed" else 0
            state.may_be_tag = any(tag.startswith(visible) for tag in tags)
            return state


def decoded(data):
    return data.decode(errors="replace")


def whole_characters(data):
    return codecs.getincrementaldecoder("utf-8")("replace").decode(data)


class Oracle:
    def __init__(self, tokenizer, prompt, rules):
        self.tokenizer, self.prompt, self.rules = tokenizer, prompt, rules
        self.eos, *self.further_ends = [None] if rules.ignore_eos else tokenizer.end_ids
        self.strings = [stop for stop in rules.stop if stop]
        self.id_stops = [(list(ids), ids) for ids in rules.stop_token_sequences]
        for stop in self.strings:
            if tokenizer.special_ids & set(encoding := tokenizer.encode(stop)):
                self.id_stops.append((encoding, stop))

    def told(self, resumed_after=()):
        """The stop words of a backend whose prompt includes the tokens `resumed_after`."""
        prompt, words = [*self.prompt, *resumed_after], []
        if not self.rules.thinking:
            words += [ids for ids, _ in self.id_stops]
            for stop in self.strings:
                encoding = self.tokenizer.encode(stop)
                if b"".join(map(self.piece, encoding)).endswith(stop.encode()):
                    words.append(encoding)
        words += [[i] for i in self.further_ends]
        words = [w for w in words if not any(prompt[-n:] == w[:n] for n in range(1, len(w)))]
        return [] if self.rules.min_new_tokens else words

    def piece(self, token_id):
        is_silent = self.rules.skip_special_tokens and token_id in self.tokenizer.special_ids
        return b"" if is_silent else self.tokenizer.piece(token_id)

    def split(self, ids, pieces, is_over):
        tokens = list(zip(range(1, len(ids) + 1), ids, pieces, strict=True))
        data, thinking = b"".join(pieces), self.rules.thinking
        if not thinking:
            return Split(tokens)
        scanned = scan(data, thinking)
        has_answer = not scanned.is_open and (is_over or not scanned.may_be_tag)
        ends = [len(b"".join(pieces[:n])) for n, *_ in tokens]
        answer = []
        for (n, token_id, piece), end in zip(tokens, ends, strict=True):
            if has_answer and end > scanned.start:
                answer.append((n, token_id, piece[max(scanned.start - end + len(piece), 0) :]))
            # A token that has no text passes, unless it comes in reasoning or a possible tag.
            elif not piece and not (then := scan(data[:end], thinking)).is_open:
                answer += [(n, token_id, piece)] * (then.start == end)
        count = next((n for n, end in enumerate(ends, 1) if end >= scanned.tag_end > 0), 0)
        return Split(answer, scanned.reasoning, len(ids) if scanned.is_open else count)

    def held(self, split):
        ids, data, lengths = split.ids, split.data(), [0]
        for stop in (s.encode() for s in self.strings):
            lengths += [k for k in range(len(stop)) if data.endswith(stop[:k])]
        for word, _ in self.id_stops:
            starts = [k for k in range(1, len(word)) if ids[-k:] == word[:k]]
            lengths += [len(data) - len(split.data(-k)) for k in starts]
        return 0 if self.rules.include_stop else max(lengths)

    def winner(self, split):
        """The end and start of the winning match, and the stops that match just there."""
        for k, (position, _, _) in enumerate(split.answer, 1):
            ids, data = split.ids[:k], split.data(k)
            found = [
                (end, end - len(stop.encode()), stop)
                for stop in self.strings
                for end in range(len(split.data(k - 1)) + 1, len(data) + 1)
                if data[:end].endswith(stop.encode())
            ]
            found += [
                (len(data), len(split.data(k - len(word))), stop)
                for word, stop in self.id_stops
                if ids[-len(word) :] == word
            ]
            if found and position > self.rules.min_new_tokens:
                span = min(match[:2] for match in found)
                return *span, tuple(match[2] for match in found if match[:2] == span)
        return 0, 0, ()

    def outcome(self, tokens, resumed_at=0):
        """For a backend that sends `tokens` whatever it was told, and then ends the text.

        With `resumed_at`, a second backend took over after that many tokens.
        """
        rules, released = self.rules, []
        tokens = tokens[: tokens.index(self.eos)] if self.eos in tokens else tokens
        for n in range(1, len(tokens) + 1):
            ids = tokens[:n]
            is_end = n > rules.min_new_tokens and ids[-1] in self.further_ends
            pieces = [*map(self.piece, ids[:-1]), b"" if is_end else self.piece(ids[-1])]
            split = self.split(ids, pieces, is_over=is_end)
            end, start, stops = self.winner(split)
            told = self.told(tokens[:resumed_at] if n > resumed_at else ())
            overrun = n < len(tokens) and any(ids[-len(word) :] == word for word in told)
            if is_end and end == start:
                split = self.split(ids[:-1], pieces[:-1], is_over=True)
                ending = "stop_overrun" if overrun else "eos_token"
                return self.ended(split, n - 1, released, ending, ignores_stops=True)
            if stops and overrun:
                return self.ended(split, n, released, "stop_overrun")
            if stops or n == rules.max_new_tokens:
                return self.ended(self.split(ids, pieces, is_over=True), n, released, "length")
            data = split.data()
            released.append(whole_characters(data[: len(data) - self.held(split)]))
        split = self.split(tokens, list(map(self.piece, tokens)), is_over=True)
        return self.ended(split, len(tokens), released, "eos_token")

    def text_outcome(self, pieces):
        """For a backend that sends each token's text with no id, and then ends the text."""
        released = []
        for n in range(1, len(pieces) + 1):
            is_last = n == self.rules.max_new_tokens
            split = self.split([None] * n, pieces[:n], is_over=is_last)
            if is_last or self.winner(split)[2]:
                return self.ended(split, n, released, "length")
            data = split.data()
            released.append(whole_characters(data[: len(data) - self.held(split)]))
        split = self.split([None] * len(pieces), pieces, is_over=True)
        return self.ended(split, len(pieces), released, "eos_token")

    def ended(self, split, count, released, ending, ignores_stops=False):
        """A stop match in `split` cuts the text, and wins over any `ending` but an overrun."""
        end, start, stops = self.winner(split)
        data = split.data()
        if stops and not ignores_stops:
            data = data[: end if self.rules.include_stop else start]
            ending = ending if ending == "stop_overrun" else "stop_sequence"
        else:
            stops = (None,)
        reasoning = decoded(split.reasoning), split.reasoning_tokens
        return Outcome(decoded(data), ending, count, released, stops, *reasoning)
