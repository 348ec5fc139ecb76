"""Writing log lines from a thread, so that a collector which stops reading blocks no request."""

import logging
import os
import queue
import threading
import time

from gateway.observability import metrics

STDERR = 2
MAX_LINES = 10_000
# How long the writer thread lets log lines gather. Waking it for each would cost more than the
# line.
GATHER_S = 0.05
FLUSH_TIMEOUT_S = 1.0


def log_in_background() -> None:
    """Replace the root log handler with one that queues lines for a background thread to write."""
    root = logging.getLogger()
    root.handlers = [_LogQueue(root.handlers[0].formatter)]
    logging.captureWarnings(True)


def flush() -> None:
    """Wait briefly for queued log lines to be written, as a worker's exit skips `atexit`."""
    for handler in logging.getLogger().handlers:
        handler.flush()


class _LogQueue(logging.Handler):
    """Queues log lines for standard error, and drops and counts those that do not fit."""

    def __init__(self, formatter: logging.Formatter | None) -> None:
        # SimpleQueue, unlike Queue, is safe in a signal handler. `flush` queues an Event, which the
        # writer thread sets when it gets there.
        self._lines: queue.SimpleQueue[bytes | threading.Event] = queue.SimpleQueue()
        super().__init__()
        self.setFormatter(formatter)
        threading.Thread(target=self._write_lines, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < MAX_LINES:
            try:
                self._lines.put(f"{self.format(record)}\n".encode(errors="backslashreplace"))
            except Exception:  # A bad log record must not fail the code that logs it.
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
                    # Bypass sys.stderr, where a blocked write holds a lock that Python needs at
                    # exit.
                    line = line[os.write(STDERR, line) :]
            except OSError:
                metrics.DROPPED_LOG_LINES.inc()
            if self._lines.empty():
                time.sleep(GATHER_S)
