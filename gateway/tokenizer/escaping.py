"""Keeping text that spells a special token, such as `<|im_end|>`, from becoming that token."""

import re
from collections.abc import Iterable
from itertools import groupby

# The mark that escapes a special token: the text on each side of it is tokenized separately. It is
# a lone surrogate, which neither a request's JSON nor decoded output can contain.
BREAK = "\udfff"
BEFORE_BREAK = re.compile(f"([^{BREAK}]){BREAK}+")
# Zero-width characters that break up an escaped special token for a backend that tokenizes itself.
SEPARATORS = "\u200b\u2060\u2063\u2064"
LEADING_PUNCTUATION = re.compile(r"[\W_]+(?=.)", re.DOTALL)


class Spellings:
    """Finds and escapes the places where a text spells one of a set of special tokens."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._pattern = re.compile(_any_of(sorted(set(spellings))) or "(?!)")

    def find(self, text: str) -> int:
        """The index at which the text first spells one of the tokens, or else the text's length."""
        found = self._pattern.search(text)
        return found.start() if found else len(text)

    def escape(self, text: str, mark: str = BREAK) -> str:
        """The text with `mark` inside each special token that it spells, even overlapping ones."""
        pieces, done, position = [], 0, 0
        while found := self._pattern.search(text, position):
            # Break the token after its leading punctuation, where tokenizers split text anyway.
            punctuation = LEADING_PUNCTUATION.match(found[0])
            cut = found.start() + (punctuation.end() if punctuation else 1)
            pieces.append(text[done:cut])
            done, position = max(done, cut), found.start() + 1
        return mark.join([*pieces, text[done:]])


def unescaped(text: str) -> str:
    return text.replace(BREAK, "")


def separators_in(text: str) -> tuple[str, ...]:
    """Each character that precedes a `BREAK`, paired with the zero-width separator to put there.

    The separator is one that the text itself never has after those characters. So wherever the
    model copies such a pair, the gateway knows that the separator is its own, and can take it out.
    """
    if BREAK not in text:
        return ()
    before = sorted(set(BEFORE_BREAK.findall(text)))

    def is_in_text(separator: str) -> bool:
        return any(char + form in text for char in before for form in forms_of(separator))

    separator = min(SEPARATORS, key=is_in_text)
    return tuple(char + separator for char in before)


def forms_of(separator: str) -> tuple[str, ...]:
    """A zero-width separator, and the escapes with which a model writes it in JSON or code."""
    return separator, f"\\u{ord(separator):04x}", f"\\u{ord(separator):04X}"


def for_text_backend(text: str) -> str:
    """A prompt for a backend that tokenizes: zero-width characters break up its escaped tokens."""
    pairs = {pair[0]: pair for pair in separators_in(text)}
    return BEFORE_BREAK.sub(lambda found: pairs[found[1]], text) if pairs else text


def escaped_again(part: str, original: str) -> str:
    """Undo `for_text_backend` on a part of a prompt: zero-width separators become `BREAK` again."""
    for pair in separators_in(original):
        part = part.replace(pair, pair[0] + BREAK)
    return part


def _any_of(words: list[str]) -> str:
    """A regex for any of the sorted words, shortest first. As a trie, it is fast with thousands."""
    if not words or not words[0]:
        return ""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in groupby(words, lambda word: word[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
