"""Graceful shutdown: on a signal, a worker refuses new requests and lets open streams finish."""

import asyncio
import logging
import signal
from types import FrameType

from gateway.generation.admission import Admission

log = logging.getLogger(__name__)


def drain_on_signal(admission: Admission, grace_s: float) -> None:
    """Install SIGINT and SIGTERM handlers that give open streams `grace_s` seconds to finish.

    They wrap uvicorn's handler, which on a second Ctrl-C would cancel every RPC and so risk
    crashing Triton.
    """
    loop = asyncio.get_running_loop()
    uvicorn_handler = signal.getsignal(signal.SIGTERM)
    assert callable(uvicorn_handler)
    signals: list[int] = []

    def drain() -> None:
        admission.drain()
        loop.call_later(grace_s, admission.end_all)
        if admission.running:
            log.info(
                "Waiting up to %g s for %d open streams. Ctrl-C again ends them now.",
                grace_s,
                len(admission.running),
            )

    def handle(signum: int, frame: FrameType | None) -> None:
        if not signals:
            loop.call_soon_threadsafe(drain)
            uvicorn_handler(signum, frame)
        elif signum == signal.SIGINT:
            loop.call_soon_threadsafe(admission.end_all)
        signals.append(signum)

    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, handle)  # uvicorn restores the original handlers when it exits.
