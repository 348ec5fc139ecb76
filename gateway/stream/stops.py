"""Matching one stream's stop strings on its text, and its stop sequences on its token ids."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gateway.request import Ids, Rules
from gateway.stream.events import Stop
from gateway.stream.markers import MarkerTable, symbols_of
from gateway.stream.scanner import Scanner
from gateway.tokenizer import Tokenizer


class Match(NamedTuple):
    """A stop that matched, with its span as offsets into the bytes that were scanned."""

    start: int
    end: int
    stop: Stop


class StopMatcher:
    """Finds a request's stops in its output, and tracks how much text could still become one."""

    def __init__(self, tokenizer: Tokenizer, rules: Rules, markers: MarkerTable | None) -> None:
        # The byte patterns and token id patterns to scan for, each with the caller's stop.
        self._text_stops: dict[bytes | tuple[int, ...], Stop] = {}
        self._id_stops: dict[Ids, Stop] = {
            tuple(ids): tuple(ids) for ids in rules.stop_token_sequences if len(ids)
        }
        self.encodings: dict[str, Ids] = {}
        exact_encodings = []
        for text in filter(None, rules.stop):
            self._text_stops[text.encode()] = text
            if markers:
                self._text_stops[symbols_of(markers.split(text.encode()))] = text
            ids, is_exact = _encode_stop(tokenizer, text)
            self.encodings[text] = ids
            if not tokenizer.special_ids.isdisjoint(ids):
                # Match the stop by ids too, because a skipped special token leaves no text to
                # match.
                self._id_stops[ids] = text
            elif is_exact:
                exact_encodings.append(ids)
        # Token id sequences that always complete a stop, so the backend may use them as stop words.
        self.sequences = [*self._id_stops, *exact_encodings]
        self._text_scanner = Scanner(self._text_stops)
        self._id_scanner = Scanner(self._id_stops) if self._id_stops else None
        # The first two bytes of each stop string, and the first id of each stop sequence.
        self.first_bytes = tuple({text.encode()[:2] for text in self.encodings})
        self.first_ids = {ids[0] for ids in self._id_stops}
        self._token_starts: list[int] = []
        self.size = 0  # The number of the answer's bytes scanned for stops so far.
        self.undecided_bytes = 0  # How many trailing bytes could still become a stop.

    @property
    def has_partial_match(self) -> bool:
        return bool(self.undecided_bytes or (self._id_scanner and self._id_scanner.undecided))

    def advance(self, token_id: int, symbols: Sequence[int]) -> Match | None:
        """Scan one token for stops. Of several matches, the first to end wins, then the longest."""
        start = self.size
        self.size += len(symbols)
        text_matches, id_matches = self._text_scanner.feed(symbols), []
        self.undecided_bytes = self._text_scanner.undecided
        if self._id_scanner:
            self._token_starts.append(start)
            id_matches = self._id_scanner.feed((token_id,))
            if tokens := self._id_scanner.undecided:
                spanned = self.size - self._token_starts[-tokens]
                self.undecided_bytes = max(self.undecided_bytes, spanned)
        if not (text_matches or id_matches):
            return None
        matches = [
            Match(start + end - len(pattern), start + end, self._text_stops[pattern])
            for end, pattern in text_matches
        ]
        matches += [
            Match(self._token_starts[-len(ids)], self.size, self._id_stops[ids])
            for _, ids in id_matches
        ]
        return min(matches, key=lambda match: (match.end, match.start))


# A stop's token ids are cached, because a client sends the same stops with every request.
@lru_cache(maxsize=512)
def _encode_stop(tokenizer: Tokenizer, text: str) -> tuple[Ids, bool]:
    """A stop string's token ids, and whether those ids decode to text that ends in the string."""
    ids = tuple(tokenizer.encode(text))
    return ids, b"".join(map(tokenizer.piece, ids)).endswith(text.encode())


def could_start_in(prompt_ids: Sequence[int], sequence: Ids) -> bool:
    """Whether the prompt ends with the first ids of a stop sequence.

    The backend matches stop words over prompt and output together, so it could end on such a
    sequence although the output alone holds no stop.
    """
    if not prompt_ids or prompt_ids[-1] not in sequence:
        return False
    tail = tuple(prompt_ids[-len(sequence) :])
    return any(
        sequence[n - 1] == tail[-1] and sequence[:n] == tail[-n:]
        for n in range(1, min(len(sequence), len(tail) + 1))
    )
