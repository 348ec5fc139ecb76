"""One subprocess that runs grammar checks, and the queue in which clients take turns for it."""

import asyncio
import json
import signal
import subprocess
import sys
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from gateway.scheduler import Claim, Pool, Scheduler

CACHED_ANSWERS = 128
# How many grammar checks may be under way. One runs and one is ready, so that the subprocess never
# waits for the event loop.
AT_ONCE = 2
# The signals that kill a grammar check when it exhausts its CPU time or stack.
TOO_COMPLEX_SIGNALS = {signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT}

Answer = dict[str, Any] | None


class Lane:
    """Runs grammar checks one at a time in a subprocess, and gives each at most `cpu_seconds`."""

    def __init__(self, cpu_seconds: float) -> None:
        self._cpu_seconds = cpu_seconds
        self._thread = ThreadPoolExecutor(1)
        self._process: subprocess.Popen[bytes] | None = None
        self._scheduler, self._checks = Scheduler(), Pool("the grammar check", AT_ONCE)
        self._answers: dict[Hashable, Answer] = {}

    async def ask(self, question: dict[str, Any], cache_key: Hashable = None) -> Answer:
        """Run `worker.answer` in the subprocess. Returns None if it ran out of CPU time or stack.

        Cancelling the call takes the check out of the queue.
        """
        with suppress(KeyError):
            return self._answers[cache_key]
        with Claim(self._scheduler) as claim:
            await claim.take({self._checks: 1})
            return await asyncio.wrap_future(self._thread.submit(self._answer, question, cache_key))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._end_process()

    def _answer(self, question: dict[str, Any], cache_key: Hashable) -> Answer:
        # An identical check may have finished while this one queued.
        if cache_key in self._answers:
            return self._answers[cache_key]
        try:
            answer = self._ask_process(question)
        # The subprocess was killed from outside, as by a shortage of memory, so try once more.
        except ChildProcessError:
            answer = self._ask_process(question)
        if cache_key is not None:
            self._answers[cache_key] = answer
            if len(self._answers) > CACHED_ANSWERS:
                del self._answers[next(iter(self._answers))]
        return answer

    def _ask_process(self, question: dict[str, Any]) -> Answer:
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", "gateway.grammar.worker", str(self._cpu_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Keep Ctrl-C from reaching the subprocess, which exits when its standard input closes.
            process_group=0,
        )
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(question).encode() + b"\n")
            process.stdin.flush()
        if not (line := process.stdout.readline()):
            self._end_process()
            raise ChildProcessError(f"The grammar worker exited with status {process.returncode}.")
        answer: dict[str, Any] = json.loads(line)
        if "exit_status" not in answer:
            return answer
        if -answer["exit_status"] not in TOO_COMPLEX_SIGNALS:
            raise ChildProcessError(f"A grammar check exited with status {answer['exit_status']}.")
        return None

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.communicate()
