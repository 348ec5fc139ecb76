"""How a command ends on a signal. While the HTTP server runs, `server/shutdown.py` takes over."""

import os
import signal
import sys
import threading

# The wait before a signal that was lost inside a finalizer is sent again.
# It gives the finalizer time to return.
RESEND_AFTER_S = 0.05


def exit_on_signals(status: int) -> None:
    """Exit on a signal by raising SystemExit, so that child processes and files are cleaned up.

    This also sets `sys.unraisablehook`, so that a signal is not lost inside a finalizer.
    """
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda *_: sys.exit(status))
    # Treat SIGHUP as SIGTERM, unless it is already ignored, as it is under nohup.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    sys.unraisablehook = _resend_lost_signal


def _resend_lost_signal(unraisable: "sys.UnraisableHookArgs") -> None:
    """Send SIGTERM again if the handler ran inside a finalizer, where Python drops its exception.

    A thread sends it a moment later, since an exception in this hook would be dropped too.
    """
    if unraisable.exc_type is not SystemExit:
        sys.__unraisablehook__(unraisable)
        return
    resend = threading.Timer(RESEND_AFTER_S, os.kill, (os.getpid(), signal.SIGTERM))
    resend.daemon = True
    resend.start()
