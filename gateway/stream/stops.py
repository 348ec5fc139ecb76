"""One stream's stops: where they match, on text and on ids, and which the backend may be told."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from gateway.request import Ids, Rules
from gateway.stream.events import Stop
from gateway.stream.scanner import Scanner
from gateway.tokenizer import Tokenizer


class Match(NamedTuple):
    """Offsets count the bytes generated."""

    start: int
    end: int
    stop: Stop


class Stops:
    def __init__(
        self, tokenizer: Tokenizer, rules: Rules, marked: Callable[[bytes], bytes]
    ) -> None:
        """`marked` spells a string as it stands in a text whose special tokens are marked."""
        strings = {text.encode(): text for text in rules.stop if text}
        self._named: dict[bytes | Ids, Stop] = {}
        self._named.update(strings.items())
        id_stops = [tuple(ids) for ids in rules.stop_token_sequences if ids]
        self._named.update((ids, ids) for ids in id_stops)
        spellings = []
        self.encodings: dict[str, Ids] = {}
        for text in strings.values():
            ids, spells_it = _encoded(tokenizer, text)
            self.encodings[text] = ids
            if not tokenizer.special_ids.isdisjoint(ids):
                id_stops.append(ids)  # Special tokens may add no text to match on.
                self._named[ids] = text
            elif spells_it:
                spellings.append(ids)
        # Wherever one of these sequences occurs in the generated ids, a stop matches.
        self.sequences = id_stops + spellings
        spelled = {marked(data): text for data, text in strings.items()}
        self._named.update(spelled.items())
        self._in_text = Scanner(strings | spelled)
        self._in_ids = Scanner(id_stops) if id_stops else None
        self._token_starts: list[int] = []
        self.size = 0
        self.undecided_bytes = 0  # How many of the last bytes could still become a match.

    def advance(self, token_id: int, piece: bytes) -> Match | None:
        """Of the matches that this token completes, the first to end; of those, the longest."""
        before = self.size
        self.size += len(piece)
        in_text, in_ids = self._in_text.feed(piece), []
        self.undecided_bytes = self._in_text.undecided
        if self._in_ids:
            self._token_starts.append(before)
            in_ids = self._in_ids.feed((token_id,))
            if tokens := self._in_ids.undecided:
                spanned = self.size - self._token_starts[-tokens]
                self.undecided_bytes = max(self.undecided_bytes, spanned)
        if not (in_text or in_ids):
            return None
        matches = [Match(before + n - len(s), before + n, self._named[s]) for n, s in in_text]
        matches += [
            Match(self._token_starts[-len(s)], self.size, self._named[s]) for _, s in in_ids
        ]
        return min(matches, key=lambda match: (match.end, match.start))


@lru_cache(maxsize=512)  # A client sends the same stops with every request.
def _encoded(tokenizer: Tokenizer, text: str) -> tuple[Ids, bool]:
    """A string's ids, and whether their bytes end in it."""
    ids = tuple(tokenizer.encode(text))
    return ids, b"".join(map(tokenizer.piece, ids)).endswith(text.encode())


def could_start_in(prompt_ids: Sequence[int], sequence: Ids) -> bool:
    """Whether a backend, which matches over prompt and output alike, could find it astride them."""
    if not prompt_ids or prompt_ids[-1] not in sequence:
        return False
    tail = tuple(prompt_ids[-len(sequence) :])
    return any(
        sequence[n - 1] == tail[-1] and sequence[:n] == tail[-n:]
        for n in range(1, min(len(sequence), len(tail) + 1))
    )
