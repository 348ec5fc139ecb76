"""What the largest requests within the limits cost: the stall that others see, and memory.

The gateway has default settings and a context of 131,072 tokens, and starts afresh for each row.
"""

import argparse
import asyncio
import http.client
import json
import multiprocessing
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import uvloop
from load import Gateway, running

MIB = 2**20
FLAGS = ("--max-total-tokens", "131072")
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def chat(*texts: str, **fields: object) -> dict:
    return {"messages": [{"role": "user", "content": text} for text in texts]} | fields


def rows() -> Iterator[tuple[str, str, dict, int]]:
    """Each row's name, route, body, and how many clients send it at once."""
    yield "`n: 256` on 120,000 tokens", CHAT, chat(" word" * 120_000, n=256, max_tokens=4), 1
    scored = chat("Hi", n=64, max_tokens=2000, logprobs=True)
    yield "128,000 unstreamed tokens with log probabilities", CHAT, scored, 1
    yield "100 bodies of 15 MiB", CHAT, chat(" word" * 3 * MIB), 100
    # One emoji makes Python take four bytes for each of a string's characters.
    yield "15 MiB with one emoji", CHAT, chat("🦜" + "-" * 15 * MIB), 1
    yield "15 MiB that spell special tokens", CHAT, chat("<|im_end|>" * (3 * MIB // 2)), 1
    yield "120,000 messages", CHAT, chat(*["a"] * 120_000), 1
    yield "16 MiB of token ids", COMPLETIONS, {"prompt": [1] * (8 * MIB - 20)}, 1
    ids = {"prompt": [[10_000] * 7_800] * 256, "max_tokens": 1}
    yield "256 prompts with two million ids", COMPLETIONS, ids, 1
    keys = {"prompt": "Hi", "metadata": dict.fromkeys(map(hex, range(249_000)), 0)}
    yield "249,000 keys", COMPLETIONS, keys, 1
    yield "`/tokenize` on 190,000 tokens", "/tokenize", {"inputs": " word" * 190_000}, 1
    full = chat("🦜" + " a" * 60_000 + "1" * 70_000, max_tokens=30, stream=True)
    yield "1,024 chats that fill the body budget", CHAT, full, 1024
    system = {"instructions": full["messages"][0]["content"], "max_output_tokens": 30}
    yield "the same on Responses", "/v1/responses", system | {"input": "Hi", "stream": True}, 1024


def probe(port: int, longest_s) -> None:
    """Ask for /live over and over, from a process of its own, and keep the longest wait."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    while True:
        start = time.perf_counter()
        connection.request("GET", "/live")
        connection.getresponse().read()
        longest_s.value = max(longest_s.value, time.perf_counter() - start)
        time.sleep(0.005)


async def status_of(gateway: Gateway, route: str, body: str, delay_s: float) -> str:
    await asyncio.sleep(delay_s)
    reads = (await gateway.post(route, body)).reads
    return reads[0][1][9:12].decode() if reads else "closed"


async def measure(executable: str, route: str, body: dict, clients: int) -> str:
    text, spawn = json.dumps(body, separators=(",", ":")), multiprocessing.get_context("spawn")
    async with running(executable, FLAGS) as gateway:
        # Streams must last until all have started, and other replies need not.
        pacer = gateway.sources[0].pacer
        pacer.step_s, spacing_s = (2, 0.04) if body.get("stream") else (0.005, 0)
        longest_s = spawn.Value("d", lock=False)
        probing = spawn.Process(target=probe, args=(gateway.port, longest_s))
        probing.start()
        while not longest_s.value:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        calls = (status_of(gateway, route, text, n * spacing_s) for n in range(clients))
        statuses = Counter(await asyncio.gather(*calls))
        probing.kill()
        status = Path(f"/proc/{gateway.process.pid}/status").read_text()  # noqa: ASYNC240
    grown_mb = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6 - gateway.idle_mb
    answers = ", ".join(f"{code} × {n}" if n > 1 else code for code, n in sorted(statuses.items()))  # noqa: RUF001
    return f"{answers} | {1e3 * longest_s.value:.0f} | {grown_mb:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executable", help="the path of triton-gateway")
    parser.add_argument("only", nargs="?", default="", help="run the rows that have this text")
    args = parser.parse_args()
    print("| requests | statuses | longest stall, ms | peak memory above idle, MB |")
    print("|---|---|---|---|")
    for name, *row in rows():
        if args.only in name:
            print(f"| {name} | {uvloop.run(measure(args.executable, *row))} |", flush=True)


if __name__ == "__main__":
    main()
