"""Finding where in a text each of its tokens came from, which tokenizers 1.x does not report."""

from collections.abc import Iterable

import numpy as np

Span = tuple[int, int]

# How far ahead to look for a token after a normalizer has changed the text before it, in bytes.
SEARCH_AHEAD = 16
MAX_SEARCH_AHEAD = 1024


def character_spans(text: str, pieces: Iterable[bytes]) -> list[Span]:
    """The characters that each token covers, given each token's bytes.

    A token with part of a character covers all of it. Where a normalizer has changed the text, a
    token covers what lies between its neighbours that are found.
    """
    data = text.encode()
    starts_character = np.frombuffer(data, np.uint8) & 0xC0 != 0x80
    # How many characters start within the first n bytes.
    begun: list[int] = [0, *starts_character.cumsum().tolist()]
    return [
        (begun[start + 1] - 1, begun[max(end, start + 1)])
        if start < len(data)
        else (len(text), len(text))
        for start, end in _byte_spans(data, pieces)
    ]


def _byte_spans(data: bytes, pieces: Iterable[bytes]) -> list[Span]:
    spans: list[Span] = []
    position = unfound = unfound_bytes = 0
    for piece in pieces:
        start = position
        if not data.startswith(piece, position):
            # SentencePiece adds a dummy space, which the text does not have.
            piece = piece.removeprefix(b" ")
            reach = min(SEARCH_AHEAD + 4 * unfound_bytes, MAX_SEARCH_AHEAD)
            start = data.find(piece, position, position + reach + len(piece))
        if start < 0:
            unfound, unfound_bytes = unfound + 1, unfound_bytes + len(piece)
            continue
        spans += [(position, start)] * unfound
        position, unfound, unfound_bytes = start + len(piece), 0, 0
        spans.append((start, position))
    return spans + [(position, len(data))] * unfound
