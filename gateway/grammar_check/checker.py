"""Judges grammars in processes of their own.

llguidance can take minutes on one grammar, and overflow its stack on another. A thread survives
neither. The processes start with the first grammar, so a server that gets none pays nothing.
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
GRAMMARS_REMEMBERED = 128
# Out of time, or out of stack.
GRAMMARS_DOING = {signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT}


class GrammarChecker:
    """Each answer is what is wrong, or `None`."""

    def __init__(self) -> None:
        self._compilers = ThreadPoolExecutor(2)
        self._checkers = ThreadPoolExecutor(1)  # Apart, so that no ending waits for a slow grammar.
        self._own = threading.local()
        self._processes: set[subprocess.Popen[bytes]] = set()
        # The futures are shared, so nobody may cancel one.
        self._verdict = lru_cache(GRAMMARS_REMEMBERED)(self._compile)

    def grammar_error(self, grammar: Grammar) -> Future[str | None]:
        verdict = self._verdict(grammar)
        if verdict.done() and verdict.exception():  # A failure of ours says nothing of the grammar.
            self._verdict.cache_clear()
            return self._verdict(grammar)
        return verdict

    def output_error(self, grammar: Grammar, text: str) -> Future[str | None]:
        def judge() -> str | None:
            answer = {}
            with suppress(OSError):  # No process could be started. The stream is owed its ending.
                answer = self._ask(grammar, text)
            if not answer:
                log.warning("Could not check an output against its grammar, and let it pass.")
            return answer.get("fault")

        return self._checkers.submit(contextvars.copy_context().run, judge)

    def close(self) -> None:
        for threads in (self._compilers, self._checkers):
            threads.shutdown(cancel_futures=True)
        for process in list(self._processes):
            self._end(process)

    def _compile(self, grammar: Grammar) -> Future[str | None]:
        too_complex = f"it is too complex to compile in {CPU_SECONDS:g} s"
        return self._compilers.submit(lambda: self._ask(grammar, None).get("fault", too_complex))

    def _ask(self, grammar: Grammar, text: str | None) -> dict[str, str | None]:
        """Empty if there is no verdict."""
        process = self._process()
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(
                json.dumps([CPU_SECONDS, grammar.kind, grammar.text, text]).encode() + b"\n"
            )
            process.stdin.flush()
        if not (line := process.stdout.readline()):
            process.wait()
            self._end(process)
            if text is None and -process.returncode not in GRAMMARS_DOING:
                raise RuntimeError(
                    f"The grammar grammar_checker ended with status {process.returncode}."
                )
        answer: dict[str, str | None] = json.loads(line or b"{}")
        return answer

    def _process(self) -> subprocess.Popen[bytes]:
        """This thread's own, started anew if it has died."""
        process: subprocess.Popen[bytes] | None = getattr(self._own, "process", None)
        if process is None or process.poll() is not None:
            process = self._own.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gateway.grammar_check.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                process_group=0,  # Ctrl-C is for its parent. It ends when its input does.
            )
            self._processes.add(process)
        return process

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        process.kill()
        process.communicate()
        self._processes.discard(process)
