"""A config file that is read again when it changes, or on SIGHUP."""

import signal
from collections.abc import Callable
from pathlib import Path

from gateway.config.settings import Settings
from gateway.errors import SetupError

# A function that turns a config file's content, plus flags and variables, into per-model settings.
Parse = Callable[[bytes], list[Settings]]


class ConfigFile:
    """Detects changes to the config file by content, not by mtime, so a swapped symlink counts."""

    def __init__(self, path: Path, parse: Parse) -> None:
        self.path, self.parse = path, parse
        self.content = self._last_read = self._read()
        self._got_sighup = False

    def settings(self) -> list[Settings]:
        if self.content is None:
            raise SetupError(f"Cannot read {self.path}.")
        return self.parse(self.content)

    def reload_on_sighup(self) -> None:
        def note(*_: object) -> None:
            self._got_sighup = True

        signal.signal(signal.SIGHUP, note)

    def poll(self) -> bool:
        """Whether to reload the config file: after a SIGHUP, or when its content has changed.

        New content must be the same in two polls, because the file may be half written.
        """
        got_sighup, self._got_sighup = self._got_sighup, False
        before, self._last_read = self._last_read, self._read()
        is_new, is_stable = self._last_read != self.content, self._last_read == before
        if got_sighup or (is_new and is_stable):
            self.content = self._last_read
            return True
        return False

    def _read(self) -> bytes | None:
        try:
            return self.path.read_bytes()
        except OSError:
            return None
