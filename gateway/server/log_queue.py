"""Writing log lines from a thread, so that a collector which stops reading blocks no request."""

import logging
import os
import queue
import threading
import time

from gateway.observability import metrics

STDERR = 2
MAX_LINES = 10_000
GATHER_S = 0.05  # Waking the thread for each line would cost more than the line itself.
FLUSH_TIMEOUT_S = 1.0


def log_in_background() -> None:
    """Put a queue in place of the handler that `logs.configure` installed."""
    root = logging.getLogger()
    root.handlers = [_LogQueue(root.handlers[0].formatter)]
    logging.captureWarnings(True)


def flush() -> None:
    """Wait briefly for queued lines. A worker ends by a signal, which skips `atexit`."""
    for handler in logging.getLogger().handlers:
        handler.flush()


class _LogQueue(logging.Handler):
    """Queues lines for standard error. Those that do not fit are dropped, and counted."""

    def __init__(self, formatter: logging.Formatter | None) -> None:
        # Unlike Queue, this may be used from a signal handler. An Event in it is set when reached.
        self._lines: queue.SimpleQueue[bytes | threading.Event] = queue.SimpleQueue()
        super().__init__()
        self.setFormatter(formatter)
        threading.Thread(target=self._write_lines, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < MAX_LINES:
            try:
                self._lines.put(f"{self.format(record)}\n".encode(errors="backslashreplace"))
            except Exception:  # As in any handler, a bad record must not fail its caller.
                self.handleError(record)
        else:
            metrics.DROPPED_LOG_LINES.inc()

    def flush(self) -> None:
        self._lines.put(written := threading.Event())
        written.wait(FLUSH_TIMEOUT_S)

    def _write_lines(self) -> None:
        while True:
            if isinstance(line := self._lines.get(), threading.Event):
                line.set()
                continue
            try:
                while line:
                    # A blocked write to sys.stderr would hold a lock that Python needs at exit.
                    line = line[os.write(STDERR, line) :]
            except OSError:
                metrics.DROPPED_LOG_LINES.inc()
            if self._lines.empty():
                time.sleep(GATHER_S)
