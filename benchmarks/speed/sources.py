"""The two sources of paced tokens: the bare pacer, and our vLLM model in a real Triton.

Each is an async context manager, and tells afterwards when each prompt came and each token left.
"""

import asyncio
import json
import socket
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
from pacer import WORDS, Pacer
from tokenizers import Tokenizer

ROOT = Path(__file__).parents[2]


class Served(NamedTuple):
    """One request that a source has answered. Times are by `perf_counter`."""

    prompt: list[int]
    arrived_at: float
    sent_at: list[float]


@dataclass
class Source:
    address: str
    # Returns the requests that were answered since the last call.
    take_served: Callable[[], list[Served]]
    pacer: Pacer | None = None


StartSource = Callable[[str], AbstractAsyncContextManager[Source]]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@asynccontextmanager
async def backend(kind: str, *arguments: str) -> AsyncIterator[tuple[str, psutil.Process]]:
    """The address and process of a real backend, which `backend.py` runs."""
    command = [ROOT / ".venv/bin/python", "-m", "benchmarks.speed.backend", kind, *arguments]
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(*command, cwd=ROOT, stdin=pipe, stdout=pipe)
    try:
        address, pid = (await child.stdout.readline()).decode().split()
        yield address, psutil.Process(int(pid))
    finally:
        child.stdin.close()
        await child.wait()


@asynccontextmanager
async def bare_pacer(model_dir: str) -> AsyncIterator[Source]:
    """A source in this process. It speaks smg's protocol, and that of TensorRT-LLM's engine."""
    pacer, port = Pacer(Tokenizer.from_file(f"{model_dir}/tokenizer.json"), 0.02), free_port()

    def take_served() -> list[Served]:
        jobs, pacer.jobs = pacer.jobs, []
        return [Served(job.prompt, job.arrived_at, job.sent_at) for job in jobs]

    serving = asyncio.create_task(pacer.serve(port))
    try:
        yield Source(f"127.0.0.1:{port}", take_served, pacer)
    finally:
        serving.cancel()


@asynccontextmanager
async def paced_triton(
    model_dir: str, step_s: float = 0.02, *, response_per_token: bool = False
) -> AsyncIterator[Source]:
    """A real Triton with the model `vllm_tokens`, over a paced stand-in for vLLM."""
    with tempfile.NamedTemporaryFile("r") as journal:
        options = {"model": model_dir, "words": WORDS, "journal": journal.name, "step_s": step_s}
        options["response_per_token"] = response_per_token
        async with backend("paced_triton", json.dumps(options)) as (address, _):
            yield Source(address, lambda: [Served(*json.loads(line)) for line in journal])
