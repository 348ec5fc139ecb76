"""A stand-in for vLLM that gives every running request one token per step, at a fixed pace.

`backend.py` copies it into the model `vllm_tokens` as `vllm.py`, so that the model's own code runs
unchanged in a real Triton. Each finished request is noted in the journal that model.json names.
"""

import asyncio
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from tokenizers import Tokenizer

# This one module answers for every part of vLLM that the model imports.
PARTS = """config engine.arg_utils exceptions inputs lora.request sampling_params
    v1.engine.async_llm v1.engine.exceptions v1.metrics.reader"""
sys.modules.update({f"vllm.{part}": sys.modules[__name__] for part in PARTS.split()})

__version__ = "paced"
AsyncEngineArgs = LoRARequest = PoolingParams = SamplingParams = SimpleNamespace
StructuredOutputsConfig = StructuredOutputsParams = SimpleNamespace
RequestOutputKind = SimpleNamespace(DELTA="delta")
VLLMValidationError = EngineDeadError = type("NeverRaised", (Exception,), {})
get_metrics_snapshot = list


def tokens_input(ids: list[int], cache_salt: str | None) -> dict:
    return {"prompt_token_ids": ids}


class AsyncLLM:
    """As in vLLM, one step wakes all the running requests in one turn of the event loop."""

    errored = False

    def __init__(self, options: SimpleNamespace) -> None:
        self._tokenizer = Tokenizer.from_file(f"{options.model}/tokenizer.json")
        self._ids = [self.encode(word, add_special_tokens=False)[-1] for word in options.words]
        self._journal = Path(options.journal).open("a", buffering=1)  # noqa: SIM115
        self._step: asyncio.Future[float] = asyncio.Future()
        self._stepping = asyncio.create_task(self._keep_stepping(options.step_s))
        self.model_config = SimpleNamespace(
            **dict.fromkeys(("model", "tokenizer"), options.model),
            **dict.fromkeys(("revision", "tokenizer_revision", "is_multimodal_model")),
            served_model_name="paced",
            max_model_len=131072,
            max_logprobs=0,
            get_vocab_size=self._tokenizer.get_vocab_size,
            try_get_generation_config=dict,
        )
        self.vllm_config = SimpleNamespace(
            structured_outputs_config=options.structured_outputs_config,
            cache_config=SimpleNamespace(enable_prefix_caching=True),
            scheduler_config=SimpleNamespace(policy="fcfs"),
        )
        if options.response_per_token:
            _send_each_update_alone()

    @classmethod
    def from_engine_args(cls, options: SimpleNamespace) -> "AsyncLLM":
        return cls(options)

    def get_tokenizer(self) -> "AsyncLLM":
        return self

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    async def get_supported_tasks(self) -> list[str]:
        return ["generate"]

    async def generate(self, prompt: dict, params: SimpleNamespace, **_: object):
        arrived_at, sent_at = time.perf_counter(), []
        new = SimpleNamespace(finish_reason=None)
        output = SimpleNamespace(outputs=[new], num_cached_tokens=0)
        for position in range(params.max_tokens):
            sent_at.append(await self._step)
            new.token_ids = [self._ids[position % len(self._ids)]]
            if position == params.max_tokens - 1:
                new.finish_reason = "length"
                entry = [prompt["prompt_token_ids"], arrived_at, sent_at]
                # The note is written after the step's response, so that it delays no token.
                asyncio.get_running_loop().call_later(0.005, self._note, entry)
            yield output

    def shutdown(self) -> None:
        self._stepping.cancel()

    def _note(self, entry: list) -> None:
        print(json.dumps(entry), file=self._journal)

    async def _keep_stepping(self, step_s: float) -> None:
        due = time.perf_counter()
        while True:
            due = max(due + step_s, time.perf_counter())
            await asyncio.sleep(due - time.perf_counter())
            step, self._step = self._step, asyncio.Future()
            step.set_result(time.perf_counter())
            await asyncio.sleep(0)  # Let the model send this step's response.


def _send_each_update_alone() -> None:
    """Make the model send a response for each token, as NVIDIA's backends do, for comparison."""
    from vllm_tokens.outbox import Outbox

    add = Outbox.add

    def add_and_send(outbox: Outbox, *arguments: object) -> None:
        add(outbox, *arguments)
        outbox._flush()

    Outbox.add = add_and_send
