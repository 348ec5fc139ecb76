"""Counting generated tokens for a backend that returns text and no token ids."""

from gateway.tokenizer import Tokenizer

# This many trailing bytes are tokenized again with each response, because the end of a text can
# merge with what follows into different tokens.
UNSETTLED_BYTES = 48


class TokenCounter:
    """A running token count that re-tokenizes only the end of the text, so its cost is linear."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.total = self._settled = 0
        self._tail = b""

    def total_after(self, text: bytes, tokens: int | None) -> int:
        """The output's token count with `text` added. `tokens` is the backend's count of `text`."""
        if tokens is not None:
            return self.total + tokens
        return self._settled + len(self._ids(self._tail + text)) if text else self.total

    def prefix_up_to(self, text: bytes, total: int) -> bytes:
        """The longest start of `text` that keeps the output's token count within `total`."""
        ids = self._ids(self._tail + text)[: max(total - self._settled, 0)]
        size = sum(len(self._tokenizer.piece(token_id)) for token_id in ids)
        return text[: max(size - len(self._tail), 0)]

    def add(self, text: bytes, tokens: int | None, total: int) -> None:
        self.total = total
        self._tail += text
        if tokens is not None:
            self._settled, self._tail = total, b""
        elif len(self._tail) > 2 * UNSETTLED_BYTES:
            self._settle()

    def _settle(self) -> None:
        """Freeze the token count of older output, so that only its last bytes are re-tokenized."""
        ids = self._ids(self._tail)
        kept = 0
        while ids and (kept < UNSETTLED_BYTES or self._tail[-kept:][0] & 0xC0 == 0x80):
            kept += len(self._tokenizer.piece(ids.pop()))
        self._tail = self._tail[-min(kept, 8 * UNSETTLED_BYTES) :]
        self._settled = self.total - len(self._ids(self._tail))

    def _ids(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(errors="ignore"))
