import subprocess
import sys

import pytest

PROGRAM = """
import signal, time
from gateway.signals import exit_on_signals

class Finalized:
    def __del__(self):
        {in_finalizer}

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
exit_on_signals(status=7)
try:
    Finalized()
    {afterwards}
finally:
    print("cleaned up")
"""


def run(**statements):
    argv = [sys.executable, "-c", PROGRAM.format(**statements)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, check=False)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_that_arrives_inside_a_finalizer_still_ends_the_command(name):
    ended = run(in_finalizer=f"signal.raise_signal(signal.{name})", afterwards="time.sleep(600)")
    assert (ended.returncode, ended.stdout, ended.stderr) == (7, "cleaned up\n", "")


def test_another_error_in_a_finalizer_is_still_shown():
    ended = run(in_finalizer="1 / 0", afterwards="pass")
    assert (ended.returncode, "ZeroDivisionError" in ended.stderr) == (0, True)
