"""Removing from a model's output the zero-width separators that escape special tokens.

A backend that tokenizes for itself gets a zero-width separator inside any text that spells a
special token. A model that copies such text copies the separator too.
"""

import re
from collections.abc import Iterable

from gateway.tokenizer.escaping import forms_of

LONGEST_CHARACTER = 4  # The most bytes that one character takes in UTF-8.


class SeparatorFilter:
    """Drops the zero-width separators that a model copies from its prompt into its output.

    A separator is dropped only after a character that it also followed in the prompt.
    """

    def __init__(self, pairs: tuple[str, ...]) -> None:
        """Each of `pairs` is a character of the prompt and the zero-width separator after it."""
        after = b"|".join(b"(?<=%b)" % re.escape(pair[0].encode()) for pair in pairs)
        forms = [form.encode() for form in forms_of(pairs[0][1])]
        starts = {form[:size] for form in forms for size in range(1, len(form))}
        self._whole = re.compile(b"(?:%b)(?:%b)+" % (after, _any_of(forms)))
        self._unfinished = re.compile(rb"(?:%b)(?:%b)\Z" % (after, _any_of(starts)))
        self._passed = b""  # The last bytes of output, for the regexes' look-behind.
        self._held = b""  # Held-back bytes that may be the start of a zero-width separator.

    def feed(self, data: bytes, *, final: bool = False) -> bytes:
        """Strip separators from more output, holding back a partial one unless `final` is set."""
        text, start = self._whole.sub(b"", self._passed + self._held + data), len(self._passed)
        unfinished = None if final else self._unfinished.search(text, start)
        end = unfinished.start() if unfinished else len(text)
        self._passed, self._held = b"" if final else text[:end][-LONGEST_CHARACTER:], text[end:]
        return text[start:end]


def _any_of(texts: Iterable[bytes]) -> bytes:
    return b"|".join(map(re.escape, texts))
