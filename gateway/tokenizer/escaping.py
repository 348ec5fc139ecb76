"""Keeping text that spells a special token, such as `<|im_end|>`, from becoming that token."""

import re
from collections.abc import Iterable
from itertools import groupby

# `Tokenizer` cuts a text at each BREAK and tokenizes the pieces apart, so no token spans one. It is
# a lone surrogate, which neither a request's JSON nor decoded output can contain.
BREAK = "\udfff"
LEADING_PUNCTUATION = re.compile(r"[\W_]+(?=.)", re.DOTALL)


class Spellings:
    """The spellings of a set of tokens, to be found in text."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._pattern = re.compile(_any_of(sorted(set(spellings))) or "(?!)")

    def find(self, text: str) -> int:
        """Where the first spelling starts, or else the length of the text."""
        found = self._pattern.search(text)
        return found.start() if found else len(text)

    def escape(self, text: str) -> str:
        """The text with a `BREAK` inside each spelling, overlapping ones included."""
        pieces, done, position = [], 0, 0
        while found := self._pattern.search(text, position):
            # Tokenizers cut between punctuation and a word anyway, so the ids stay natural.
            punctuation = LEADING_PUNCTUATION.match(found[0])
            cut = found.start() + (punctuation.end() if punctuation else 1)
            pieces.append(text[done:cut])
            done, position = max(done, cut), found.start() + 1
        return BREAK.join([*pieces, text[done:]])


def unescaped(text: str) -> str:
    return text.replace(BREAK, "")


def for_text_backend(text: str) -> str:
    """Escaped text for a backend that tokenizes it: each `BREAK` becomes a zero-width space."""
    return text.replace(BREAK, "\u200b")


def _any_of(words: list[str]) -> str:
    """A regex for the shortest of these sorted words. As a trie, it is quick with thousands."""
    if not words or not words[0]:
        return ""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in groupby(words, lambda word: word[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
