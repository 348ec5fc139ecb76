"""Streams paced tokens through one gateway, and measures what that costs it.

The gateway has the last core. The token source and the clients share the first core and one clock,
so `delay` is from a token leaving the source to its text reaching the client. All text is checked.
"""

import asyncio
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from pacer import WORDS, Pacer
from tokenizers import Tokenizer

CORES = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Load:
    streams: int = 128
    rate: float = 50  # Tokens a second, for each stream.
    tokens: int = 256
    route: str = "/v1/completions"
    stops: tuple[str, ...] = ("\nUser:", "</answer>", "###")
    sentences: int = 20  # Of six tokens each, in the prompt.
    spacing_s: float = 0.002


@dataclass
class Figures:
    cpu_us_per_token: float
    cpu_us_per_request: float
    delay_p50_ms: float
    delay_p99_ms: float
    tokens_per_s: float
    peak_mb: float


class Client(asyncio.Protocol):
    """Only notes what arrives and when; parsing waits until the clock has stopped."""

    def __init__(self) -> None:
        self.sent_at = 0.0
        self.reads: list[tuple[float, bytes]] = []
        self.closed = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.reads.append((time.perf_counter(), data))

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def text_and_arrivals(self) -> tuple[str, list[float]]:
        text, arrivals, pending = "", [], b""
        for at, data in self.reads:
            *lines, pending = (pending + data).split(b"\n")
            for piece in (text_of(json.loads(ln[6:])) for ln in lines if ln.startswith(b"data: {")):
                text += piece
                arrivals += [at] * piece.count(" ")
        return text, arrivals


def text_of(event: dict) -> str:
    if "token" in event:
        return event["token"]["text"]
    if event.get("type") == "response.output_text.delta":
        return event["delta"]
    if event.get("type") == "content_block_delta":
        return event["delta"]["text"]
    return "".join(
        c.get("delta", {}).get("content") or c.get("text", "") for c in event.get("choices", [])
    )


@dataclass
class Gateway:
    process: psutil.Process
    port: int
    pacers: list[Pacer]
    ready_s: float = 0
    idle_mb: float = 0

    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6

    def cpu_seconds(self) -> float:
        family = [self.process, *self.process.children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in family)

    async def stream(self, load: Load, number: int) -> Client:
        await asyncio.sleep(number * load.spacing_s)
        prompt = f"This is stream {number}. " + "Tell me more about it. " * load.sentences
        request = {"model": "paced", "max_tokens": load.tokens, "stop": load.stops, "stream": True}
        messages = [{"role": "user", "content": prompt}]
        prompts = {
            "/v1/chat/completions": {"messages": messages},
            "/v1/messages": {"messages": messages},
            "/v1/responses": {"input": messages},
        }
        body = json.dumps(request | prompts.get(load.route, {"prompt": prompt}))
        return await self.post(load.route, body)

    async def post(self, route: str, body: str) -> Client:
        head = f"POST {route} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        loop = asyncio.get_running_loop()
        transport, client = await loop.create_connection(Client, "127.0.0.1", self.port)
        client.sent_at = time.perf_counter()
        transport.write((head + body).encode())
        await client.closed
        return client

    async def measure(self, load: Load) -> Figures:
        [pacer] = self.pacers
        pacer.step_s = 1 / load.rate
        cpu, start, peak = self.cpu_seconds(), time.perf_counter(), self.megabytes()
        streams = asyncio.gather(*(self.stream(load, number) for number in range(load.streams)))
        while not (await asyncio.wait([streams], timeout=0.25))[0]:
            peak = max(peak, self.megabytes())
        cpu, wall = self.cpu_seconds() - cpu, time.perf_counter() - start
        expected, delays = "".join(WORDS[n % len(WORDS)] for n in range(load.tokens)), []
        for number, client in enumerate(streams.result()):
            text, arrivals = client.text_and_arrivals()
            if text != expected:
                raise RuntimeError(f"stream {number} is wrong: {text[:80]!r}, {client.reads[-1:]}")
            sent = pacer.jobs[number].sent_at
            delays += [1e3 * (got - left) for got, left in zip(arrivals, sent, strict=True)]
        centiles, total = statistics.quantiles(delays, n=100), load.streams * load.tokens
        return Figures(
            1e6 * cpu / total,
            1e6 * cpu / load.streams,
            centiles[49],
            centiles[98],
            total / wall,
            peak,
        )


def download_tokenizer() -> str:
    name, commit = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
    return snapshot_download(name, revision=commit, allow_patterns=["*.json"])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def command(executable: str, port: int, sources: list[str], model_dir: str) -> list[str]:
    listen = ["--host", "127.0.0.1", "--port", str(port)]
    if executable == "relay":
        relay = str(Path(__file__).with_name("relay.py"))
        return [sys.executable, relay, *sources, model_dir, str(port)]
    if executable != "smg":
        backend = [
            "--triton",
            ",".join(sources),
            "--tokenizer",
            model_dir,
            "--served-name",
            "paced",
        ]
        return [executable, "serve", *backend, *listen]
    metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    backend = [
        "--worker-urls",
        *(f"grpc://{source}" for source in sources),
        "--model-path",
        model_dir,
        "--log-level",
        "warn",
    ]
    return [str(Path(sys.executable).with_name("smg")), "launch", *backend, *listen, *metrics]


@asynccontextmanager
async def running(
    executable: str,
    model_dir: str,
    flags: Sequence[str] = (),
    kinds: Sequence[type[Pacer]] = (Pacer,),
) -> AsyncIterator[Gateway]:
    """A gateway in front of one token source of each of these kinds."""
    os.sched_setaffinity(0, CORES[:1])
    tokenizer, port = Tokenizer.from_file(f"{model_dir}/tokenizer.json"), free_port()
    pacers = {free_port(): kind(tokenizer, 0.02) for kind in kinds}
    serving = [asyncio.create_task(pacer.serve(source)) for source, pacer in pacers.items()]
    sources, start = [f"127.0.0.1:{source}" for source in pacers], time.perf_counter()
    argv = ["taskset", "-c", str(CORES[-1]), *command(executable, port, sources, model_dir), *flags]
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(argv, stdout=log, stderr=log)  # noqa: ASYNC220
        try:
            gateway = Gateway(psutil.Process(child.pid), port, list(pacers.values()))
            await asyncio.wait_for(until_streaming(gateway), 60)
            gateway.ready_s, gateway.idle_mb = time.perf_counter() - start, gateway.megabytes()
            yield gateway
        except (RuntimeError, TimeoutError):
            log.seek(0)
            print(log.read()[-3000:].decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            if child.poll() is None:
                for worker in psutil.Process(child.pid).children(recursive=True):
                    worker.kill()
            child.kill()
            child.wait()
            for task in serving:
                task.cancel()


async def until_streaming(gateway: Gateway) -> None:
    while True:
        with suppress(OSError):
            if (await gateway.stream(Load(tokens=1), 0)).text_and_arrivals()[0]:
                return
        await asyncio.sleep(0.05)
