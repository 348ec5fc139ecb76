"""Running the real Triton server from NVIDIA's `nvidia-pytriton` wheel, as a child process."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NoReturn

import psutil

from gateway.errors import SetupError
from gateway.server.sockets import address_of, reserve

READY = "Started GRPCInferenceService"
POLL_S = 0.05
# A command prefix that sets PR_SET_PDEATHSIG, so Triton gets a SIGTERM and frees its shared memory
# if this process is killed. `preexec_fn` would need a fork, which can crash a process using gRPC.
WITH_PARENT = [
    sys.executable,
    "-Ic",
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); os.execv(sys.argv[1], sys.argv[1:])",
]


class Triton:
    """A running Triton process, with its gRPC address and its log."""

    def __init__(self, process: subprocess.Popen[bytes], address: str, log_file: Path) -> None:
        self.process, self.address, self._log_file = process, address, log_file
        self._stubs: list[psutil.Process] = []

    def log(self) -> str:
        return self._log_file.read_text(errors="replace")

    def wait_until_ready(self) -> None:
        while READY not in self.log():  # Triton listens only once its models have loaded.
            self._check()
            time.sleep(POLL_S)
        self._stubs = psutil.Process(self.process.pid).children()

    def wait(self) -> NoReturn:
        """Block until Triton dies, and then raise with the reason."""
        while True:
            self._check()
            time.sleep(POLL_S)

    @contextmanager
    def interrupting_on_death(self) -> Iterator[None]:
        """If Triton dies during the block, interrupt it with SIGTERM and raise with the reason."""
        leaving = threading.Event()

        def watch() -> None:
            while not leaving.wait(POLL_S):
                if self._failure():
                    os.kill(os.getpid(), signal.SIGTERM)
                    return

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            leaving.set()
            self._check()

    def _check(self) -> None:
        if failure := self._failure():
            raise SetupError(failure)

    def _failure(self) -> str | None:
        if (status := self.process.poll()) is not None:
            how = f"exited with status {status}"
            if status < 0:
                how = f"was killed by {signal.Signals(-status).name}"
            return f"Triton {how}. {_cause(self.log())}".strip()
        # Check the Python model's process too: if it dies, Triton stays up and all requests hang.
        if not all(map(_is_alive, self._stubs)):
            return "The process that runs Triton's model died. It may have run out of memory."
        return None


@contextmanager
def running_triton(
    repository: Path, host: str = "127.0.0.1", port: int = 0, flags: Sequence[str] = ()
) -> Iterator[Triton]:
    """Start Triton with only its gRPC port, wait until it is ready, and clean up afterwards."""
    # Triton would silently share a port that is in use, and binds it only once its models load.
    with reserve(host, port) as held, tempfile.TemporaryDirectory(prefix="triton-gateway-") as name:
        address, folder = address_of(held), Path(name)
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                [*WITH_PARENT, *_command(repository, address, folder), *flags],
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            triton = Triton(process, address, folder / "log")
            triton.wait_until_ready()
            yield triton
        finally:
            _kill(process, folder.name)


def _command(repository: Path, address: str, folder: Path) -> list[str]:
    server = _site_packages() / "pytriton" / "tritonserver"
    # Triton's Python backend needs the stub for this Python version in the backend's folder. The
    # installed wheel may be read-only, so that folder is copied.
    backend = shutil.copytree(server / "backends" / "python", folder / "backends" / "python")
    stubs = server / "python_backend_stubs" / sysconfig.get_python_version()
    Path(shutil.copy(stubs / "triton_python_backend_stub", backend)).chmod(0o755)
    host, _, port = address.rpartition(":")
    return [
        str(server / "bin" / "tritonserver"),
        f"--model-repository={repository}",
        f"--backend-directory={backend.parent}",
        f"--backend-config=python,shm-region-prefix-name={folder.name}",
        "--disable-auto-complete-config",
        "--allow-http=false",
        "--allow-metrics=false",
        f"--grpc-address={host}",
        f"--grpc-port={port}",
    ]


def _environment() -> dict[str, str]:
    def before(variable: str, *paths: Any) -> str:
        return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))

    libraries = Path(sys.base_prefix) / "lib", _site_packages() / "nvidia_pytriton.libs"
    return os.environ | {
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", *libraries),
        # Triton's Python stub uses the packages of the first python3 on PATH.
        "PATH": before("PATH", Path(sys.executable).parent),
    }


def _site_packages() -> Path:
    return Path(str(distribution("nvidia-pytriton").locate_file("")))


def _kill(process: subprocess.Popen[bytes], shared_memory_prefix: str) -> None:
    """Kill Triton at once. It has nothing to save, and would wait 30 seconds for open streams."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    for region in Path("/dev/shm").glob(f"{shared_memory_prefix}*"):
        region.unlink(missing_ok=True)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _cause(log: str) -> str:
    """The most useful error in Triton's log, as a sentence, or nothing."""
    if library := re.search(r"shared libraries: (libpython[\w.]+)", log):
        return f"It needs {library[1]}: install your Python's shared library (libpython)."
    # Skip the CUDA errors, which Triton always logs on a machine without a GPU.
    errors = re.findall(r'^[EF]\d{4} .*?\] "?(.*?)(?:\\n\\nAt:.*|")?$', log, re.MULTILINE)
    errors = [error for error in errors if "CUDA" not in error and "CudaDriver" not in error]
    return f"Its last error: {errors[-1]}" if errors else ""
