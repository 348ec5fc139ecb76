"""Runs one real backend for the benchmarks, prints its address and pid, and ends with its input.

This runs in the tests' environment, which has Triton and vLLM, from the repository's root.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gateway.config.settings import InitSettings
from gateway.cpu.server import running_triton
from gateway.model_folders import write_vllm_model
from tests.support import real_vllm
from tests.support.teams import free_port

Started = Iterator[tuple[str, int]]


@contextmanager
def paced_triton(scratch: Path, options: str) -> Started:
    """Triton with our model, over the stand-in for vLLM. `options` is its model.json."""
    (scratch / "model.json").write_text(options)
    model = write_vllm_model(
        InitSettings(repository=scratch / "models", model_json=scratch / "model.json")
    )
    shutil.copy(Path(__file__).with_name("paced_vllm.py"), model / "1" / "vllm.py")
    with running_triton(model.parent) as triton:
        yield triton.address, triton.process.pid


@contextmanager
def vllm_in_triton(scratch: Path) -> Started:
    model = real_vllm.one_layer_model(scratch / "model")
    with real_vllm.running_vllm(scratch, model, served_model_name="paced") as triton:
        yield triton.address, triton.process.pid


@contextmanager
def vllm_serve(scratch: Path) -> Started:
    model, port = real_vllm.one_layer_model(scratch / "model"), free_port()
    options = {"model": str(model), "served_model_name": "paced", "host": "127.0.0.1", "port": port}
    command = [real_vllm.PYTHON, "-m", "vllm.entrypoints.openai.api_server"]
    for name, value in (real_vllm.ENGINE_OPTIONS | options).items():
        command.append("--" + name.replace("_", "-"))
        if value is not True:
            command.append(value if isinstance(value, str) else json.dumps(value))
    with (scratch / "log").open("w") as log:
        environment = os.environ | real_vllm.VARIABLES
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server:
            try:
                yield f"127.0.0.1:{port}", server.pid
            finally:
                server.terminate()


if __name__ == "__main__":
    kinds = {kind.__name__: kind for kind in (paced_triton, vllm_in_triton, vllm_serve)}
    with (
        tempfile.TemporaryDirectory() as folder,
        kinds[sys.argv[1]](Path(folder), *sys.argv[2:]) as started,
    ):
        print(*started, flush=True)
        sys.stdin.read()
