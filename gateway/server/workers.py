"""Supervising several worker processes, each of which ends with its parent."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
from time import monotonic

from uvicorn import Config
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors.multiprocess import Multiprocess, Process

log = logging.getLogger(__name__)

PING_TIMEOUT_S = 0.2
# A worker that answers no ping for this long is killed. Loading a tokenizer holds the GIL for
# seconds.
HUNG_AFTER_S = 60


class Workers(Multiprocess):
    """uvicorn's supervisor, changed to notice a dead worker at once and close ports at shutdown."""

    def __init__(self, config: Config, sockets: list[socket.socket]) -> None:
        on_sighup = signal.getsignal(signal.SIGHUP)
        super().__init__(config, sockets)
        # Restore the gateway's SIGHUP handler, because uvicorn's would restart every worker.
        signal.signal(signal.SIGHUP, on_sighup)
        self._silent_since: dict[int, float] = {}

    def keep_subprocess_alive(self) -> None:
        # Ping each worker only briefly. uvicorn's own check waits out a hung worker's whole
        # timeout, and meanwhile misses other workers' deaths and signals.
        for position, worker in enumerate(self.processes):
            if self.should_exit.is_set() or self._is_alive(position, worker):
                continue
            how = "hung" if worker.exitcode is None else f"ended with status {worker.exitcode}"
            worker.kill()
            worker.join()
            if worker.exitcode == STARTUP_FAILURE:
                log.error("Worker %s failed to start, so the gateway is stopping.", worker.pid)
                self.should_exit.set()
                return
            log.warning("Worker %s %s, and is being replaced.", worker.pid, how)
            self._silent_since.pop(position, None)
            self.processes[position] = Process(self.config, self.sockets)
            self.processes[position].start()

    def terminate_all(self) -> None:
        # Close the sockets now, or new connections would hang for the whole grace period.
        for listener in self.sockets:
            listener.close()
        super().terminate_all()

    def _is_alive(self, position: int, worker: Process) -> bool:
        if worker.is_alive(PING_TIMEOUT_S):
            self._silent_since.pop(position, None)
            return True
        silent_s = monotonic() - self._silent_since.setdefault(position, monotonic())
        return worker.process.is_alive() and silent_s < HUNG_AFTER_S


def shut_down_with_parent() -> None:
    """Shut this worker down when its parent is killed, so that it does not keep the port."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            log.warning("The parent process has died, so this worker is shutting down.")
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
