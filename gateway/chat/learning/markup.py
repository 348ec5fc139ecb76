"""Comparing and splitting pieces of a template's markup, without cutting a tag or a word in two."""

import re
from itertools import takewhile

TAG = r'<[^<>\s"=\ue000-\ue00f]*>|\[/?[A-Z_]+\]'
ATOM = re.compile(rf"{TAG}|[^\W\d]+|\d+|\s+|.", re.DOTALL)
# A model may put any white space between two tags, or where the template has a line break.
BETWEEN_PIECES = re.compile(r"\s*\n\s*|(?<=>)\s*(?=<)|(?<=\])\s*(?=\[/?[A-Z])")


def common_prefix(*texts: str) -> str:
    return "".join(_shared(*map(ATOM.findall, texts)))


def common_suffix(*texts: str) -> str:
    return "".join(reversed(_shared(*(ATOM.findall(text)[::-1] for text in texts))))


def pieces(text: str) -> list[str]:
    """Markup as the delimiters to match one by one."""
    return [piece for part in BETWEEN_PIECES.split(text) if (piece := part.strip())]


def after(prefix: str, text: str) -> str | None:
    """What follows `prefix` in `text`, whatever their white space. None if it has another start."""
    found = re.match(r"\s*".join(["", *map(re.escape, "".join(prefix.split()))]), text)
    return text[found.end() :] if found else None


def _shared(*lists: list[str]) -> list[str]:
    return [first for first, *_ in takewhile(lambda s: len(set(s)) == 1, zip(*lists, strict=False))]
