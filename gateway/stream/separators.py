"""Taking the gateway's own separators out of a model's output.

A backend that tokenizes for itself gets a zero-width separator inside any text that spells a
special token. A model that copies such text copies the separator too.
"""

import re
from collections.abc import Iterable

from gateway.tokenizer.escaping import forms_of

LONGEST_CHARACTER = 4  # In bytes of UTF-8.


class SeparatorFilter:
    """Drops each separator that follows a character which it also followed in the prompt."""

    def __init__(self, pairs: tuple[str, ...]) -> None:
        """`pairs` are those of `escaping.separators_in`."""
        after = b"|".join(b"(?<=%b)" % re.escape(pair[0].encode()) for pair in pairs)
        forms = [form.encode() for form in forms_of(pairs[0][1])]
        starts = {form[:size] for form in forms for size in range(1, len(form))}
        self._whole = re.compile(b"(?:%b)(?:%b)+" % (after, _any_of(forms)))
        self._unfinished = re.compile(rb"(?:%b)(?:%b)\Z" % (after, _any_of(starts)))
        self._passed = b""  # The last bytes that were passed on, for the look-behind.
        self._held = b""  # Bytes that may be the start of a separator.

    def feed(self, data: bytes, *, final: bool = False) -> bytes:
        """The bytes that are known to be no separator. With `final`, nothing stays held."""
        text, start = self._whole.sub(b"", self._passed + self._held + data), len(self._passed)
        unfinished = None if final else self._unfinished.search(text, start)
        end = unfinished.start() if unfinished else len(text)
        self._passed, self._held = b"" if final else text[:end][-LONGEST_CHARACTER:], text[end:]
        return text[start:end]


def _any_of(texts: Iterable[bytes]) -> bytes:
    return b"|".join(map(re.escape, texts))
