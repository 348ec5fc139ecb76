"""The rules of a stream by brute force: slow, and plain enough to trust."""

import codecs
from dataclasses import dataclass


@dataclass
class Outcome:
    text: str
    ending: str
    generated_tokens: int
    released: list[str]  # All the text that is out after each token but the last.
    stops: tuple = (None,)  # Those that may be named; two can span the very same text.


class Oracle:
    def __init__(self, tokenizer, prompt, rules):
        self.tokenizer, self.rules = tokenizer, rules
        self.eos, *self.further_ends = [None] if rules.ignore_eos else tokenizer.end_ids
        self.strings = [stop for stop in rules.stop if stop]
        self.id_stops = [(list(ids), ids) for ids in rules.stop_token_sequences]
        told = []
        for stop in self.strings:
            encoding = tokenizer.encode(stop)
            if tokenizer.special_ids & set(encoding):
                self.id_stops.append((encoding, stop))
            elif self.data(encoding).endswith(stop.encode()):
                told.append(encoding)
        told += [ids for ids, _ in self.id_stops] + [[i] for i in self.further_ends]
        told = [w for w in told if not any(prompt[-n:] == w[:n] for n in range(1, len(w)))]
        self.told = [] if rules.min_new_tokens else told

    def data(self, ids):
        silent = self.tokenizer.special_ids if self.rules.skip_special_tokens else ()
        return b"".join(self.tokenizer.piece(i) for i in ids if i not in silent)

    def held(self, ids):
        data, lengths = self.data(ids), [0]
        for stop in (s.encode() for s in self.strings):
            lengths += [k for k in range(len(stop)) if data.endswith(stop[:k])]
        for word, _ in self.id_stops:
            lengths += [
                len(self.data(word[:k])) for k in range(1, len(word)) if ids[-k:] == word[:k]
            ]
        return 0 if self.rules.include_stop else max(lengths)

    def matches(self, ids, data):
        """As (end, start, stop), for those that the last of `ids` completes."""
        ends = range(len(self.data(ids[:-1])) + 1, len(data) + 1)
        found = [
            (end, end - len(stop.encode()), stop)
            for stop in self.strings
            for end in ends
            if data[:end].endswith(stop.encode())
        ]
        return found + [
            (len(data), len(self.data(ids[: -len(word)])), stop)
            for word, stop in self.id_stops
            if ids[-len(word) :] == word
        ]

    def outcome(self, tokens):
        """For a backend that sends `tokens` whatever it was told, and then ends the text."""
        rules, released, data = self.rules, [], b""
        tokens = tokens[: tokens.index(self.eos)] if self.eos in tokens else tokens
        for n in range(1, len(tokens) + 1):
            ids, counts = tokens[:n], n > rules.min_new_tokens
            is_end = counts and ids[-1] in self.further_ends
            data = self.data(ids[:-1] if is_end else ids)
            matches = self.matches(ids, data) if counts else []
            end, start = min((match[:2] for match in matches), default=(0, 0))
            overrun = n < len(tokens) and any(ids[-len(w) :] == w for w in self.told)
            if is_end and end == start:
                ending = "stop_overrun" if overrun else "eos_token"
                return Outcome(data.decode(errors="replace"), ending, n - 1, released)
            if matches:
                text = data[: end if rules.include_stop else start].decode(errors="replace")
                stops = tuple(match[2] for match in matches if match[:2] == (end, start))
                ending = "stop_overrun" if overrun else "stop_sequence"
                return Outcome(text, ending, n, released, stops)
            if n == rules.max_new_tokens:
                return Outcome(data.decode(errors="replace"), "length", n, released)
            safe = data[: len(data) - self.held(ids)]
            released.append(codecs.getincrementaldecoder("utf-8")("replace").decode(safe))
        return Outcome(data.decode(errors="replace"), "eos_token", len(tokens), released)
