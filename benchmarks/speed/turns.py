"""Long multi-turn chats, as agents hold them, through one gateway in front of four replicas.

Each replica is a paced token source. Its prefix cache is simulated after the clock has stopped:
blocks of 32 tokens, of which the least recently used are evicted first.
"""

import asyncio
import json
import os
import random
import statistics
from collections import OrderedDict
from dataclasses import dataclass
from pydoc_data.topics import topics

from load import Gateway, running, tokenizer
from pacer import WORDS
from sources import Served, StartSource, bare_pacer

CHATS, TURNS, REPLICAS = 32, 8, 4
MEAN_PAUSE_S = 2
BLOCK_TOKENS, CACHE_TOKENS = 32, 160_000
REPLY_TOKENS = 16
REPLY = "".join(WORDS[n % len(WORDS)] for n in range(REPLY_TOKENS))
PROSE = " ".join(" ".join(topics.values()).split()).split(". ")
# Each gateway at its best: smg's cache of tokenized prefixes is off by default.
SMG_FLAGS = ("--tokenizer-cache-enable-l1",)
OUR_FLAGS = ("--max-total-tokens", "131072")


def cached_tokens(served: list[Served]) -> int:
    """How many prompt tokens a replica's cache would have held when they came."""
    blocks: OrderedDict[int, None] = OrderedDict()
    found = 0
    for prompt, *_ in sorted(served, key=lambda each: each.arrived_at):
        keys, key = [], 0
        for start in range(0, len(prompt) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            keys.append(key := hash((key, *prompt[start : start + BLOCK_TOKENS])))
        found += next((n for n, key in enumerate(keys) if key not in blocks), len(keys))
        for key in reversed(keys):  # A prompt's end is evicted before its start.
            blocks[key] = None
            blocks.move_to_end(key)
        while len(blocks) * BLOCK_TOKENS > CACHE_TOKENS:
            blocks.popitem(last=False)
    return found * BLOCK_TOKENS


@dataclass
class Turn:
    """One request of a chat, with the whole history so far."""

    messages: list[dict[str, str]]
    pause_s: float
    sent_at: float = 0

    def __post_init__(self) -> None:
        request = {"model": "paced", "messages": self.messages, "max_tokens": REPLY_TOKENS}
        self.body = json.dumps(request | {"stream": True})

    async def send(self, gateway: Gateway) -> str:
        client = await gateway.post("/v1/chat/completions", self.body)
        self.sent_at = client.sent_at
        return client.text_and_arrivals()[0]


def conversations(systems: int) -> list[list[Turn]]:
    """Chats that share `systems` system prompts, and grow from 8,000 tokens to 16,000."""
    draw = random.Random(0)

    def text(tokens: int) -> str:
        sentences: list[str] = []
        while sum(map(len, sentences)) < tokens * 4.2:
            sentences.append(draw.choice(PROSE)[:400])
        return ". ".join(sentences)

    prompts, chats = [text(2000) for _ in range(systems)], []
    for number in range(CHATS):
        messages, turns = [{"role": "system", "content": prompts[number % systems]}], []
        for turn in range(TURNS):
            said = f"{text(1000 if turn else 6000)} (chat {number} turn {turn})"
            messages = [*messages, {"role": "user", "content": said}]
            turns.append(Turn(messages, draw.uniform(0, 2 * MEAN_PAUSE_S)))
            messages = [*messages, {"role": "assistant", "content": REPLY}]
        chats.append(turns)
    return chats


async def talk(gateway: Gateway, turns: list[Turn]) -> None:
    for turn in turns:
        await asyncio.sleep(turn.pause_s)
        if (reply := await turn.send(gateway)) != REPLY:
            raise RuntimeError(f"a reply is wrong: {reply!r}")


async def until_all_are_used(gateway: Gateway) -> None:
    used: set[int] = set()
    while len(used) < REPLICAS:
        hellos = [Turn([{"role": "user", "content": os.urandom(400).hex()}], 0) for _ in range(8)]
        await asyncio.gather(*(hello.send(gateway) for hello in hellos))
        used |= {n for n, served in enumerate(await gateway.take_served()) if served}


def forward_delays(chats: list[list[Turn]], replicas: list[list[Served]]) -> list[float]:
    """The time from sending each turn until a replica had it. Two chats' ids are checked."""
    delays = []
    for prompt, at, _ in (each for served in replicas for each in served):
        ending = tokenizer().decode(prompt[-32:])
        chat, _, turn = ending.rpartition("(chat ")[2].split(")")[0].split()
        sent = chats[int(chat)][int(turn)]
        delays.append(at - sent.sent_at)
        said = "".join(
            f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in sent.messages
        )
        if int(chat) < 2 and prompt != tokenizer().encode(f"{said}<|im_start|>assistant\n").ids:
            raise RuntimeError(f"the ids of chat {chat}, turn {turn} are not the tokenizer's")
    return delays


async def measure(
    executable: str, *flags: str, systems: int = 4, source: StartSource = bare_pacer
) -> dict[str, float]:
    flags += SMG_FLAGS if executable == "smg" else OUR_FLAGS
    chats = conversations(systems)
    async with running(executable, flags, [source] * REPLICAS) as gateway:
        await asyncio.wait_for(until_all_are_used(gateway), 60)
        cpu_before = gateway.cpu_seconds()
        await asyncio.gather(*(talk(gateway, turns) for turns in chats))
        cpu = gateway.cpu_seconds() - cpu_before
        replicas = await gateway.take_served()
    tokens = [sum(len(each.prompt) for each in served) for served in replicas]
    return {
        "cpu_ms_per_turn": 1e3 * cpu / (CHATS * TURNS),
        "forward_p50_ms": 1e3 * statistics.median(forward_delays(chats, replicas)),
        "cached_percent": 100 * sum(map(cached_tokens, replicas)) / sum(tokens),
        "busiest_percent": 100 * max(tokens) / statistics.mean(tokens),
    }
