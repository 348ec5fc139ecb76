"""100,000 requests, good and bad, through two real Tritons that die, freeze and fail in turn.

Run it from the checkout, as `python -m benchmarks.soak`. The gateway runs in this process, so that
its tasks can be counted.
"""

import argparse
import asyncio
import gc
import json
import logging
import random
import signal
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.soak_requests import Requests
from gateway.cpu.server import running_triton
from gateway.server.event_loop import EventLoop
from tests.chat.families import agent_folder
from tests.support.gateway import running_gateway
from tests.support.triton import Repository

CLIENTS = 24
FAULTS = ["killed", "frozen", "failing"]
FAULT_S, CALM_S = 7, 8
MOST_FAILED = 0.02  # The share of requests that a replica's fault may end with an error.


class Replica:
    """A Triton that can be given a fault, and then mended."""

    def __init__(self, repository: Repository, stack: ExitStack) -> None:
        self._repository, self._stack = repository, stack.enter_context(ExitStack())
        self.triton = self._stack.enter_context(running_triton(repository.models))

    def check_alive(self) -> None:
        if self.triton.process.poll() is not None:
            raise RuntimeError("Triton has crashed.")

    async def suffer(self, fault: str) -> None:
        self.check_alive()
        if fault == "killed":
            self._stack.close()
            port = int(self.triton.address.rpartition(":")[2])
            # On a thread that lasts, because Triton ends with the thread that started it.
            self.triton = await asyncio.to_thread(
                self._stack.enter_context, running_triton(self._repository.models, port=port)
            )
        elif fault == "frozen":
            self.triton.process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(FAULT_S)
            self.triton.process.send_signal(signal.SIGCONT)
        else:
            mend = self._repository.break_replica(self.triton, "The engine has failed.")
            await asyncio.sleep(FAULT_S)
            mend()


async def settled() -> dict[str, int]:
    await asyncio.sleep(10)
    gc.collect()
    process = psutil.Process()
    return {
        "MB": process.memory_info().rss // 10**6,
        "objects": len(gc.get_objects()),
        "tasks": len(asyncio.all_tasks()),
        "sockets": len(process.net_connections()),
    }


async def run_round(requests: Requests, replicas: list[Replica], count: int) -> Counter[str]:
    outcomes, kinds = Counter(), requests.draw(count)

    async def client() -> None:
        while kinds:
            outcome = await requests.send(kinds.pop())
            outcomes[outcome] += 1

    clients, turn = asyncio.gather(*(client() for _ in range(CLIENTS))), 0
    while not (await asyncio.wait([clients], timeout=CALM_S))[0]:
        await replicas[turn % len(replicas)].suffer(FAULTS[turn % len(FAULTS)])
        turn += 1
    await clients
    for replica in replicas:
        replica.check_alive()
    print(json.dumps({"outcomes": outcomes, "faults": turn}), flush=True)
    return outcomes


async def soak(repository: Repository, count: int) -> bool:
    settings = {"client_timeout": 2, "token_timeout": 5, "max_total_tokens": 100_000}
    settings |= {"tokenizer": agent_folder(), "tool_parser": "hermes", "keep_alive": 1}
    with ExitStack() as stack:
        replicas = [Replica(repository, stack) for _ in range(2)]
        async with running_gateway([r.triton.address for r in replicas], **settings) as gateway:
            requests = await Requests.scripted(repository, gateway)
            outcomes = await run_round(requests, replicas, count // 20)  # This warms up.
            before = await settled()
            outcomes += await run_round(requests, replicas, count)
            after = await settled()
    print(json.dumps({"before": before, "after": after}))
    leaks = any(after[name] > before[name] for name in ("tasks", "sockets"))
    leaks |= any(after[name] > 1.1 * before[name] for name in ("MB", "objects"))
    failed = sum(number for name, number in outcomes.items() if name.startswith("backend_"))
    is_wrong = any(name.startswith("WRONG") for name in outcomes)
    return not (leaks or is_wrong or failed > MOST_FAILED * outcomes.total())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    count = parser.parse_args().requests
    random.seed(0)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner(loop_factory=EventLoop) as runner:
        repository = Repository(Path(folder))
        repository.add("tensorrt_llm")
        sys.exit(not runner.run(soak(repository, count)))


if __name__ == "__main__":
    main()
