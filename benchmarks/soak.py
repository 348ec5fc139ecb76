"""20,000 requests, good and bad, through two real Tritons that are killed in turn.

Run it from the checkout, as `python -m benchmarks.soak`. The gateway runs in this process, so that
its tasks can be counted.
"""

import argparse
import asyncio
import gc
import json
import logging
import random
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil
import uvloop

from gateway.cpu.server import running_triton
from tests.support.gateway import running_gateway
from tests.support.tokenizers import ids
from tests.support.triton import Repository

CLIENTS = 24
TEXT = " the end is 🦜 not the end."
KINDS = {"plain": 50, "stop": 20, "overrun": 8, "bad": 10, "leave": 11.9, "stall": 0.1}
EXPECTED = {
    "plain": ("eos_token", TEXT),
    "stop": ("stop_sequence", " the end is 🦜 n"),
    "overrun": ("stop_overrun", " the end"),
    "bad": ("invalid_request", ""),
}


class Soak:
    def __init__(self, repository: Repository, port: int) -> None:
        self.port, self.outcomes = port, Counter()
        good = repository.script(TEXT, step_s=0.002).prompt
        flood = repository.script(ids(" word") * 60_000, burst=2000, then="hang").prompt
        self.bodies = {
            "plain": {"inputs": good, "stop": " the end is near"},
            "stop": {"inputs": good, "stop": "ot the"},
            "overrun": {
                "inputs": repository.script(TEXT, honours_stops=False).prompt,
                "stop": " is",
            },
            "bad": {"inputs": good, "max_tokens": -1},
            "leave": {"inputs": good},
            "stall": {"inputs": flood, "max_tokens": 70_000},
        }

    async def client(self, kinds: list[str]) -> None:
        while kinds:
            kind = kinds.pop()
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port, limit=2**16)
            body = json.dumps(self.bodies[kind] | {"stream": True}).encode()
            writer.write(
                b"POST /generate HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
            )
            if kind in ("leave", "stall"):
                await asyncio.sleep(4 if kind == "stall" else random.random() * 0.05)
                self.outcomes[kind] += 1
            else:
                self.outcomes[judge(kind, await reader.read())] += 1
            writer.transport.abort()


def judge(kind: str, reply: bytes) -> str:
    lines = reply.decode().splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.endswith("}")]
    endings = [
        e.get("code") or e["details"]["finish_reason"] for e in events if e.get("details", 1)
    ]
    text = "".join(event["token"]["text"] for event in events if "token" in event)
    ending, whole = EXPECTED[kind]
    if endings == [ending] and text == whole:
        return kind
    # A replica that dies while the gateway waits for it to end at a stop is an error, by rule 9.
    if (kind, endings, text) == ("overrun", ["backend_unavailable"], whole):
        return "lost at its stop"
    return f"WRONG: {kind} gave {endings} and {text!r}"


async def settled() -> dict[str, int]:
    await asyncio.sleep(7)
    gc.collect()
    process = psutil.Process()
    sockets, megabytes = len(process.net_connections()), process.memory_info().rss // 10**6
    return {
        "MB": megabytes,
        "objects": len(gc.get_objects()),
        "tasks": len(asyncio.all_tasks()),
        "sockets": sockets,
    }


async def soak(repository: Repository, requests: int) -> bool:
    with ExitStack() as first, ExitStack() as second:
        stacks = [first, second]
        tritons = [stack.enter_context(running_triton(repository.models)) for stack in stacks]
        settings = {"client_timeout": 2, "max_total_tokens": 100_000}
        async with running_gateway([t.address for t in tritons], **settings) as gateway:
            run = Soak(repository, int(gateway.url.rpartition(":")[2]))
            restarts = crashes = 0
            for count in (2000, requests):  # The first round warms up.
                run.outcomes.clear()
                restarts, before = 0, await settled()
                kinds = random.choices(list(KINDS), list(KINDS.values()), k=count)
                clients = asyncio.gather(*(run.client(kinds) for _ in range(CLIENTS)))
                while not (await asyncio.wait([clients], timeout=8))[0]:
                    turn = restarts % 2
                    crashes += sum(triton.process.poll() is not None for triton in tritons)
                    stacks[turn].close()
                    port = int(tritons[turn].address.rpartition(":")[2])
                    tritons[turn] = await start(stacks[turn], repository, port)
                    restarts += 1
                await clients
            after = await settled()
            crashes += sum(triton.process.poll() is not None for triton in tritons)
    print(json.dumps({"outcomes": run.outcomes, "restarts": restarts, "crashes": crashes}))
    print(json.dumps({"before": before, "after": after}))
    leaks = any(after[name] > before[name] for name in ("tasks", "sockets"))
    leaks |= any(after[name] > 1.1 * before[name] for name in ("MB", "objects"))
    return not (crashes or leaks or any(name.startswith("WRONG") for name in run.outcomes))


async def start(stack: ExitStack, repository: Repository, port: int):
    # On a thread that lasts, because Triton ends with the thread that started it.
    return await asyncio.to_thread(
        stack.enter_context, running_triton(repository.models, port=port)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    random.seed(0)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        repository = Repository(Path(folder))
        repository.add("tensorrt_llm")
        sys.exit(not uvloop.run(soak(repository, parser.parse_args().requests)))


if __name__ == "__main__":
    main()
