"""What a token costs outside vLLM's engine: in `vllm serve`, and in Triton, our model and gateway.

Both run real vLLM on the CPU, with the same one-layer model of random weights.
"""

import asyncio
import json
from contextlib import suppress

import psutil
from load import Gateway, Load, started
from sources import backend

LOAD = Load()


async def cost(server: Gateway, roots: list[psutil.Process]) -> float:
    """The µs of CPU a token of these processes and their children, except the engine's own."""

    def seconds() -> float:
        family = [each for root in roots for each in (root, *root.children(recursive=True))]
        [engine] = [process for process in family if process.name().startswith("VLLM::Engine")]
        return sum(sum(process.cpu_times()[:2]) for process in family if process != engine)

    before = seconds()
    if not all(await asyncio.gather(*(stream(server, n) for n in range(LOAD.streams)))):
        raise RuntimeError("a stream did not run to its token limit")
    return 1e6 * (seconds() - before) / LOAD.streams / LOAD.tokens


async def stream(server: Gateway, number: int) -> bool:
    """Run one stream, and return whether it had all its tokens."""
    options = {"ignore_eos": True, "temperature": 0, "stream_options": {"include_usage": True}}
    client = await server.post(LOAD.route, json.dumps(LOAD.body(number) | options))
    return b'"completion_tokens":%d' % LOAD.tokens in b"".join(data for _, data in client.reads)


async def until_serving(server: Gateway) -> None:
    while True:
        with suppress(OSError):
            if await stream(server, 0):
                return
        await asyncio.sleep(1)


async def measure(executable: str, orders: list[int]) -> list[dict[str, dict[str, float]]]:
    """Each run's figures. Both servers stay up, since vLLM is slow to start, and take turns."""
    async with (
        backend("vllm_in_triton") as (triton_address, triton),
        backend("vllm_serve") as (address, vllm),
        started(executable, [triton_address], None, []) as (gateway, port),
    ):
        sides = {
            "on vLLM": (Gateway(gateway, port), [triton, gateway]),
            "vllm serve": (Gateway(vllm, int(address.rpartition(":")[2])), [vllm]),
        }
        for server, _ in sides.values():
            await asyncio.wait_for(until_serving(server), 400)
        return [
            {
                name: {"cpu_us_per_token": await cost(*side)}
                for name, side in list(sides.items())[::order]
            }
            for order in orders
        ]
