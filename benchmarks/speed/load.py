"""Streams paced tokens through one gateway, and measures what that costs it.

The gateway has the last core. The token source and the clients share the first core and one clock,
so `delay` is from a token leaving the source to its text reaching the client. All text is checked.
"""

import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from pacer import WORDS
from sources import Served, Source, StartSource, bare_pacer, free_port
from tokenizers import Tokenizer

CORES = sorted(os.sched_getaffinity(0))
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": CITY}} for n in ("map", "time")]
TOOLS_TEMPLATE = ("--chat-template", str(Path(__file__).with_name("tools.jinja")))


@dataclass(frozen=True)
class Load:
    streams: int = 128
    rate: float = 50  # Tokens a second, for each stream.
    tokens: int = 256
    route: str = "/v1/completions"
    stops: tuple[str, ...] = ("\nUser:", "</answer>", "###")
    sentences: int = 20  # Of six tokens each, in the prompt.
    spacing_s: float = 0.002
    has_tools: bool = False

    def body(self, number: int) -> dict:
        prompt = f"This is stream {number}. " + "Tell me more about it. " * self.sentences
        body = {"model": "paced", "max_tokens": self.tokens, "stop": self.stops, "stream": True}
        messages = [{"role": "user", "content": prompt}]
        prompts = {
            "/v1/chat/completions": {"messages": messages},
            "/v1/messages": {"messages": messages},
            "/v1/responses": {"input": messages},
        }
        tools = {"tools": TOOLS} if self.has_tools else {}
        return body | prompts.get(self.route, {"prompt": prompt}) | tools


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
    sources: Sequence[Source] = ()
    ready_s: float = 0
    idle_mb: float = 0

    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6

    def cpu_seconds(self) -> float:
        family = [self.process, *self.process.children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in family)

    async def stream(self, load: Load, number: int) -> Client:
        await asyncio.sleep(number * load.spacing_s)
        return await self.post(load.route, json.dumps(load.body(number)))

    async def take_served(self) -> list[list[Served]]:
        """The requests that each source has answered since the last call."""
        await asyncio.sleep(0.2)  # A source in Triton notes a request just after it has ended.
        return [source.take_served() for source in self.sources]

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
        if pacer := self.sources[0].pacer:
            pacer.step_s = 1 / load.rate
        cpu, start, peak = self.cpu_seconds(), time.perf_counter(), self.megabytes()
        streams = asyncio.gather(*(self.stream(load, number) for number in range(load.streams)))
        while not (await asyncio.wait([streams], timeout=0.25))[0]:
            peak = max(peak, self.megabytes())
        cpu, wall = self.cpu_seconds() - cpu, time.perf_counter() - start
        expected, delays = "".join(WORDS[n % len(WORDS)] for n in range(load.tokens)), []
        [served] = await self.take_served()
        sent_at = {stream_number(each.prompt): each.sent_at for each in served}
        for number, client in enumerate(streams.result()):
            text, arrivals = client.text_and_arrivals()
            if text != expected:
                raise RuntimeError(f"stream {number} is wrong: {text[:80]!r}, {client.reads[-1:]}")
            sent = sent_at[number]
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


@cache
def tokenizer_folder() -> str:
    name, commit = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
    return snapshot_download(name, revision=commit, allow_patterns=["*.json"])


@cache
def tokenizer() -> Tokenizer:
    return Tokenizer.from_file(f"{tokenizer_folder()}/tokenizer.json")


def stream_number(prompt: list[int]) -> int:
    return int(re.search(r"stream (\d+)", tokenizer().decode(prompt))[1])


def command(executable: str, port: int, sources: list[str], model_dir: str | None) -> list[str]:
    listen = ["--host", "127.0.0.1", "--port", str(port)]
    if executable == "relay":
        relay = str(Path(__file__).with_name("relay.py"))
        return [sys.executable, relay, *sources, model_dir, str(port)]
    if executable != "smg":
        model = ["--tokenizer", model_dir, "--served-name", "paced"] if model_dir else []
        return [executable, "serve", "--triton", ",".join(sources), *model, *listen]
    metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    workers = ["--worker-urls", *(f"grpc://{source}" for source in sources)]
    options = ["--model-path", model_dir, "--log-level", "warn", *listen, *metrics]
    return [str(Path(sys.executable).with_name("smg")), "launch", *workers, *options]


@asynccontextmanager
async def started(
    executable: str, addresses: list[str], model_dir: str | None, flags: Sequence[str]
) -> AsyncIterator[tuple[psutil.Process, int]]:
    """A gateway's process, on the last core, and its port. Its log is shown if a load fails."""
    argv = command(executable, port := free_port(), addresses, model_dir)
    with tempfile.TemporaryFile() as log:
        pinned = ["taskset", "-c", str(CORES[-1]), *argv, *flags]
        child = subprocess.Popen(pinned, stdout=log, stderr=log)  # noqa: ASYNC220
        try:
            yield psutil.Process(child.pid), port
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


@asynccontextmanager
async def running(
    executable: str, flags: Sequence[str] = (), kinds: Sequence[StartSource] = (bare_pacer,)
) -> AsyncIterator[Gateway]:
    """A gateway that is ready, in front of one token source of each of these kinds."""
    os.sched_setaffinity(0, CORES[:1])
    async with AsyncExitStack() as stack:
        sources = [await stack.enter_async_context(kind(tokenizer_folder())) for kind in kinds]
        addresses, start = [source.address for source in sources], time.perf_counter()
        # Our model in Triton describes itself, so only the bare pacer needs a tokenizer named.
        model_dir = tokenizer_folder() if sources[0].pacer else None
        async with started(executable, addresses, model_dir, flags) as (process, port):
            gateway = Gateway(process, port, sources)
            await asyncio.wait_for(until_streaming(gateway), 60)
            gateway.ready_s, gateway.idle_mb = time.perf_counter() - start, gateway.megabytes()
            yield gateway


async def until_streaming(gateway: Gateway) -> None:
    while True:
        with suppress(OSError):
            if (await gateway.stream(Load(tokens=1), 0)).text_and_arrivals()[0]:
                return
        await asyncio.sleep(0.05)
