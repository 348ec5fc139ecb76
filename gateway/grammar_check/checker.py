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
from typing import Any, NamedTuple

from gateway.request import Grammar, GrammarEngine

log = logging.getLogger(__name__)

CPU_SECONDS = 1.0
CACHED_GRAMMARS = 128
# The signals that kill a checking subprocess when a grammar exhausts its CPU time or stack.
TOO_COMPLEX_SIGNALS = {signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT}


TOO_COMPLEX = f"it is too complex to check in {CPU_SECONDS:g} s"


class Prepared(NamedTuple):
    """The text to send to the backend for a grammar, or else the reason that it is refused."""

    text: str = ""
    error: str | None = None


class GrammarChecker:
    """Checks grammars and outputs in subprocesses, because either check can hang or crash."""

    def __init__(self) -> None:
        # Each of these threads talks to a subprocess of its own. Output checks have a separate
        # thread, so that a stream's ending never waits behind a grammar that is slow to compile.
        self._grammar_threads, self._output_thread = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._local = threading.local()
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._cached_prepare = lru_cache(CACHED_GRAMMARS)(self._prepare)

    def prepare(self, grammar: Grammar, engine: GrammarEngine) -> Future[Prepared]:
        """Rewrite a grammar for a backend, and compile it. Do not cancel the shared future."""
        result = self._cached_prepare(grammar, engine)
        if result.done() and result.exception():  # The checker failed, not the grammar: try again.
            self._cached_prepare.cache_clear()
            return self._cached_prepare(grammar, engine)
        return result

    def output_error(self, grammar: Grammar, text: str) -> Future[str | None]:
        """Why a finished output does not fit its grammar, or None if it does."""

        def check() -> str | None:
            answer: dict[str, Any] | None = {}
            # If no subprocess can be started, the stream must still end.
            with suppress(OSError, RuntimeError):
                answer = self._ask_worker(grammar, output=text)
            # The backend may not have enforced all of a schema, so an unchecked output is unsafe.
            if not answer and grammar.kind == "json_schema":
                return TOO_COMPLEX if answer is None else "the validator could not check it"
            if not answer:
                log.warning("Could not check an output against its grammar, so it was accepted.")
            return answer["error"] if answer else None

        return self._output_thread.submit(contextvars.copy_context().run, check)

    def close(self) -> None:
        for threads in (self._grammar_threads, self._output_thread):
            threads.shutdown(cancel_futures=True)
        for process in list(self._processes):
            self._kill(process)

    def _prepare(self, grammar: Grammar, engine: GrammarEngine) -> Future[Prepared]:
        return self._grammar_threads.submit(
            lambda: Prepared(**self._ask_worker(grammar, engine=engine) or {"error": TOO_COMPLEX})
        )

    def _ask_worker(self, grammar: Grammar, **question: Any) -> dict[str, Any] | None:
        """The answer of `worker.answer`, or None if the worker ran out of CPU time or stack."""
        question |= {"cpu_seconds": CPU_SECONDS, "kind": grammar.kind, "text": grammar.text}
        process = self._worker()
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(question).encode() + b"\n")
            process.stdin.flush()
        if not (line := process.stdout.readline()):
            process.wait()
            self._kill(process)
            if -process.returncode not in TOO_COMPLEX_SIGNALS:
                raise RuntimeError(f"The grammar worker exited with status {process.returncode}.")
            return None
        answer: dict[str, Any] = json.loads(line)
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
