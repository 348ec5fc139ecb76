"""Forward passes and time on the CPU engine: guided with and without fast-forward, and free."""

import json
import statistics
import threading
import time
from contextlib import closing
from typing import Any

from torch import Tensor

from gateway.config.settings import DEFAULT_HF_MODEL
from gateway.cpu.engine import CpuEngine
from gateway.cpu.guide_compiler import GuideCompiler
from gateway.cpu.model_runner import ModelRunner
from gateway.cpu.request import EngineConfig, Inputs
from gateway.stream import Tokenizer

PROMPT = "Ada, 36, is a paying customer in London who wants no newsletter. Her record in JSON:\n"
FIELDS = {
    "customer_first_name": {"type": "string", "maxLength": 12},
    "customer_age_in_years": {"type": "integer", "minimum": 0, "maximum": 120},
    "city_of_residence": {"enum": ["London", "Paris", "Tokyo"]},
    "is_paying_customer": {"type": "boolean"},
    "wants_the_newsletter": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": [*FIELDS],
    "additionalProperties": False,
}


class CountingRunner(ModelRunner):
    passes = 0

    def forward(self, *arguments: Any) -> list[Tensor]:
        self.passes += 1
        return super().forward(*arguments)


class Sender:
    def __init__(self) -> None:
        self.tokens, self.error, self.over = 0, "", threading.Event()

    def respond(self, ids: list[int], log_probs: list[float] | None, final: bool) -> None:
        self.tokens += len(ids)
        if final:
            self.over.set()

    def fail(self, message: str) -> None:
        self.error = message
        self.over.set()

    def note_reuse(self, tokens: int) -> None:
        pass

    def is_cancelled(self) -> bool:
        return False


def measure(runner: CountingRunner, name: str, inputs: Inputs, fast_forward: bool) -> int:
    """Prints the median of three runs after a warm-up, and gives the tokens of one."""
    size = runner.context_size
    # With no prefix cache, so that every run computes its prompt.
    config = EngineConfig(runner.vocab_size, size, size - 1, True, False, 1, fast_forward, 0, 32)
    seconds = []
    with closing(CpuEngine(runner, GuideCompiler(DEFAULT_HF_MODEL), config, print)) as engine:
        for _ in range(4):
            runner.passes, sender, start = 0, Sender(), time.perf_counter()
            engine.submit(name, inputs, sender)
            sender.over.wait()
            seconds.append(time.perf_counter() - start)
            if sender.error:
                raise RuntimeError(sender.error)
    median = statistics.median(seconds[1:])
    rate = sender.tokens / median
    print(f"| {name} | {sender.tokens} | {runner.passes} | {median:.2f} | {rate:.1f} |")
    return sender.tokens


def main() -> None:
    runner, tokenizer = CountingRunner(DEFAULT_HF_MODEL), Tokenizer.load(DEFAULT_HF_MODEL)
    free = {"input_ids": tokenizer.encode_prompt(PROMPT), "streaming": [True]}
    guided = free | {
        "request_output_len": [200],
        "end_id": [tokenizer.end_ids[0]],
        "guided_decoding_guide_type": [b"json_schema"],
        "guided_decoding_guide": [json.dumps(SCHEMA).encode()],
    }
    print("| run | tokens | forward passes | seconds | tokens a second |\n|---|---|---|---|---|")
    tokens = measure(runner, "guided, with fast-forward", guided, True)
    measure(runner, "guided, without", guided, False)
    measure(runner, "free", free | {"request_output_len": [tokens]}, False)


if __name__ == "__main__":
    main()
