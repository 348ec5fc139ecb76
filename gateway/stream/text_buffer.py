from codecs import utf_8_decode


class Text:
    """Turns bytes into whole characters. Sent text cannot be taken back, so some bytes wait."""

    def __init__(self) -> None:
        self._waiting = b""
        self._released = bytearray()  # A list of strings would take 60 bytes for each token.

    def add(self, piece: bytes) -> None:
        self._waiting += piece

    def release(self, *, hold: int) -> str:
        """All but the last `hold` bytes, and any character that is not yet whole."""
        text, used = utf_8_decode(self._waiting[: len(self._waiting) - hold], "replace", False)
        self._waiting = self._waiting[used:]
        self._released += text.encode()
        return text

    def flush(self, *, drop: int = 0) -> str:
        """All but the last `drop` bytes, which are lost. An unfinished character is U+FFFD."""
        text = self._waiting[: len(self._waiting) - drop].decode(errors="replace")
        self._waiting = b""
        self._released += text.encode()
        return text

    def released(self) -> str:
        return self._released.decode()
