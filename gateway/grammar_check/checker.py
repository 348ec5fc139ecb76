"""The pool of subprocesses that check grammars and structured output.

llguidance can take minutes on one grammar and overflow its stack on another, and a thread can be
protected from neither. The subprocesses start on first use, so they cost nothing until then.
"""

import contextvars
import json
import logging
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache

from gateway.request import Grammar

log = logging.getLogger(__name__)

CPU_SECONDS = 1.0
CACHED_GRAMMARS = 128
# The signals that kill a checking subprocess when a grammar exhausts its CPU time or stack.
TOO_COMPLEX_SIGNALS = {signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT}


class GrammarChecker:
    """Checks grammars in subprocesses, because llguidance can hang or crash.

    Each check returns a future of an error message, or of None if the check passed.
    """

    def __init__(self) -> None:
        # Each of these threads talks to a subprocess of its own. Output checks have a separate
        # thread, so that a stream's ending never waits behind a grammar that is slow to compile.
        self._grammar_threads, self._output_thread = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._local = threading.local()
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._cached_check = lru_cache(CACHED_GRAMMARS)(self._check_grammar)

    def grammar_error(self, grammar: Grammar) -> Future[str | None]:
        """Check that a grammar compiles. The future is cached and shared, so do not cancel it."""
        result = self._cached_check(grammar)
        if result.done() and result.exception():  # The checker failed, not the grammar: try again.
            self._cached_check.cache_clear()
            return self._cached_check(grammar)
        return result

    def output_error(self, grammar: Grammar, text: str) -> Future[str | None]:
        """Check that a finished output fits its grammar. It passes if the check cannot be made."""

        def check() -> str | None:
            answer = {}
            with suppress(OSError):  # No subprocess could be started, but the stream must end.
                answer = self._ask_worker(grammar, text)
            if not answer:
                log.warning("Could not check an output against its grammar, so it was accepted.")
            return answer.get("error")

        return self._output_thread.submit(contextvars.copy_context().run, check)

    def close(self) -> None:
        for threads in (self._grammar_threads, self._output_thread):
            threads.shutdown(cancel_futures=True)
        for process in list(self._processes):
            self._kill(process)

    def _check_grammar(self, grammar: Grammar) -> Future[str | None]:
        too_complex = f"it is too complex to compile in {CPU_SECONDS:g} s"
        return self._grammar_threads.submit(
            lambda: self._ask_worker(grammar, None).get("error", too_complex)
        )

    def _ask_worker(self, grammar: Grammar, text: str | None) -> dict[str, str | None]:
        """The worker's answer, `{"error": …}`. It is empty if the worker died or could not tell."""
        process = self._worker()
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(
                json.dumps([CPU_SECONDS, grammar.kind, grammar.text, text]).encode() + b"\n"
            )
            process.stdin.flush()
        if not (line := process.stdout.readline()):
            process.wait()
            self._kill(process)
            if text is None and -process.returncode not in TOO_COMPLEX_SIGNALS:
                raise RuntimeError(f"The grammar worker exited with status {process.returncode}.")
        answer: dict[str, str | None] = json.loads(line or b"{}")
        return answer

    def _worker(self) -> subprocess.Popen[bytes]:
        """The calling thread's subprocess, which is started if it is not running."""
        process: subprocess.Popen[bytes] | None = getattr(self._local, "process", None)
        if process is None or process.poll() is not None:
            process = self._local.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gateway.grammar_check.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                # Keep Ctrl-C from reaching the worker. It exits when its standard input closes.
                process_group=0,
            )
            self._processes.add(process)
        return process

    def _kill(self, process: subprocess.Popen[bytes]) -> None:
        process.kill()
        process.communicate()
        self._processes.discard(process)
