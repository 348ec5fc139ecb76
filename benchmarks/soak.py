"""100,000 requests, good and bad, through two real Tritons that die, freeze and fail in turn.

A third Triton runs real vLLM. Three keys compete for too few streams, and the config is reloaded
at each fault.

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
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path

import psutil

from benchmarks.soak_requests import REFUSED, Requests
from gateway.config.file import ConfigFile
from gateway.config.loader import load
from gateway.config.settings import Settings
from gateway.cpu.server import running_triton
from gateway.server.event_loop import EventLoop
from tests.chat.families import agent_folder
from tests.support.gateway import gateway_from
from tests.support.real_vllm import one_layer_model, running_vllm
from tests.support.triton import Repository

# The key of each client. Those of `safe` stay within its reserved streams.
CLIENTS = ["hog"] * 14 + ["limited"] * 6 + ["safe"] * 4
CONFIG = """
max_streams = 22
max_queue = 1
client_timeout = 2
keep_alive = 1
response_store_mib = 1
token_timeout = {token_timeout}

[[models]]
served_name = "engine"
triton = {engines}
model = "tensorrt_llm"
tokenizer = "{tokenizer}"
tool_parser = "hermes"
max_total_tokens = 100_000

[[models]]
served_name = "vllm"
triton = "{vllm}"
model = "vllm_tokens"
tokenizer = "{tokenizer}"
max_streams = 12

[[keys]]
name = "hog"
key = "hog"
priority = 1

[[keys]]
name = "limited"
key = ["limited", "spare-{token_timeout}"]
max_streams = 5
tokens_per_minute = 1_000_000_000

[[keys]]
name = "safe"
key = "safe"
reserved_streams = 4
"""
FAULTS = ["killed", "frozen", "failing"]
FAULT_S, CALM_S = 7, 8
MOST_FAILED = 0.02  # The share of requests that a replica's fault may end with an error.


class Replica:
    """A Triton that can be given a fault, and then mended."""

    def __init__(self, repository: Repository, stack: ExitStack) -> None:
        self._repository, self._stack = repository, stack.enter_context(ExitStack())
        self.triton = self._stack.enter_context(running_triton(repository.models))

    def check_alive(self) -> None:
        if (status := self.triton.process.poll()) is not None:
            raise RuntimeError(f"Triton has crashed, with {status}:\n{self.triton.log()[-3000:]}")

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


async def run_round(
    requests: Requests, replicas: list[Replica], reload: Callable[[], None], count: int
) -> Counter[str]:
    outcomes, kinds = Counter(), requests.draw(count)

    async def client(own_key: str) -> None:
        while kinds:
            kind = kinds.pop()
            # The gateway learns late that a client has left, which would take `safe` over its 4.
            key = own_key if kind.ending else "hog"
            while (outcome := await requests.send(kind, key)) == REFUSED and key != "safe":
                outcomes[f"{REFUSED} for {key}"] += 1
                await asyncio.sleep(0.1)
            outcomes["WRONG: 429 within reserved streams" if outcome == REFUSED else outcome] += 1

    clients, turn = asyncio.gather(*map(client, CLIENTS)), 0
    while not (await asyncio.wait([clients], timeout=CALM_S))[0]:
        reload()
        await replicas[turn % len(replicas)].suffer(FAULTS[turn % len(FAULTS)])
        turn += 1
    await clients
    for replica in replicas:
        replica.check_alive()
    print(json.dumps({"outcomes": outcomes, "faults": turn}), flush=True)
    return outcomes


async def soak(repository: Repository, count: int) -> bool:
    scratch, timeouts = repository.models.parent, cycle([5, 5.5])
    with ExitStack() as stack:
        replicas = [Replica(repository, stack) for _ in range(2)]
        (own := scratch / "vllm").mkdir()
        model = one_layer_model(own / "model")
        vllm = stack.enter_context(running_vllm(own, model, repository.scripts))
        path, engines = scratch / "gateway.toml", [replica.triton.address for replica in replicas]

        def reload() -> None:
            """Replace both models, and one of a key's secrets."""
            values = {"engines": engines, "vllm": vllm.address, "tokenizer": agent_folder()}
            path.write_text(CONFIG.format(token_timeout=next(timeouts), **values))

        reload()
        file = ConfigFile(path, partial(load, Settings, {"config": path}))
        async with gateway_from(file.settings(), file) as gateway:
            gateway.headers["x-api-key"] = "hog"
            requests = await Requests.scripted(repository, gateway)
            outcomes = await run_round(requests, replicas, reload, count // 20)  # This warms up.
            before = await settled()
            outcomes += await run_round(requests, replicas, reload, count)
            after = await settled()
    print(json.dumps({"before": before, "after": after}))
    leaks = any(after[name] > before[name] for name in ("tasks", "sockets"))
    leaks |= any(after[name] > 1.1 * before[name] for name in ("MB", "objects"))
    failed = sum(number for name, number in outcomes.items() if name.startswith("backend_"))
    is_wrong = any(name.startswith("WRONG") for name in outcomes)
    return not (leaks or is_wrong or failed > MOST_FAILED * count)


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
