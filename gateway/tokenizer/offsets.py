"""Finding where in a text each of its tokens came from, which tokenizers 1.x does not report."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

Span = tuple[int, int]

# How far ahead to look for a token after a normalizer has changed the text before it, in bytes.
SEARCH_AHEAD = 16
MAX_SEARCH_AHEAD = 1024
MAX_SHRINKING = 4  # A normalizer can turn a character of four bytes into one of a single byte.


def character_spans(text: str, pieces: Iterable[bytes]) -> list[Span]:
    """The characters that each token covers, given each token's bytes.

    A token with part of a character covers all of it. Where a normalizer has changed the text, a
    token covers what lies between its neighbours that are found.
    """
    data = text.encode()
    starts_character = np.frombuffer(data, np.uint8) & 0xC0 != 0x80
    # For each byte offset in the text, the number of characters that start before it.
    characters_before: list[int] = [0, *starts_character.cumsum().tolist()]
    return [
        (characters_before[start + 1] - 1, characters_before[max(end, start + 1)])
        if start < len(data)
        else (len(text), len(text))
        for start, end in _byte_spans(data, pieces)
    ]


def _byte_spans(data: bytes, pieces: Iterable[bytes]) -> list[Span]:
    spans: list[Span] = []
    position = unmatched = unmatched_bytes = 0
    for piece, next_piece in pairwise([*pieces, b""]):
        start = position
        if not data.startswith(piece, position):
            # SentencePiece adds a dummy space, which the text does not have.
            piece = piece.removeprefix(b" ")
        if not data.startswith(piece, position):
            # Search the text for this token and the next together: one alone may match too late.
            both = piece + next_piece
            reach = min(SEARCH_AHEAD + MAX_SHRINKING * unmatched_bytes, MAX_SEARCH_AHEAD)
            start = data.find(both, position, position + reach + len(both))
        if start < 0:
            unmatched, unmatched_bytes = unmatched + 1, unmatched_bytes + len(piece)
            continue
        spans += [(position, start)] * unmatched
        position, unmatched, unmatched_bytes = start + len(piece), 0, 0
        spans.append((start, position))
    return spans + [(position, len(data))] * unmatched
