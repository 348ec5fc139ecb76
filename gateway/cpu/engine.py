"""Continuous batching: requests join and leave one running batch between forward passes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from gateway.cpu.guide_compiler import GuideCompiler
from gateway.cpu.lora import AdapterCache
from gateway.cpu.model_runner import ModelRunner, Segment
from gateway.cpu.prefix_cache import PrefixCache
from gateway.cpu.request import EngineConfig, EngineRequest, Inputs, InvalidInputs
from gateway.cpu.sequence import ResponseSender, RunningSequence

MAX_RUNNING = 64
# Chunked prefill: a long prompt is spread over many forward passes, so other streams keep moving.
TOKENS_PER_PASS = 128
# A run of tokens that a grammar forces goes into one forward pass, up to this many tokens.
MAX_FORCED_TOKENS = 512


class CpuEngine:
    """The demo's inference engine, which batches requests and runs the model on its own thread."""

    def __init__(
        self,
        runner: ModelRunner,
        guides: GuideCompiler,
        config: EngineConfig,
        log: Callable[[str], None],
    ) -> None:
        self._runner, self._guides, self._config, self._log = runner, guides, config, log
        self._sequences: list[RunningSequence] = []
        self._prefixes = PrefixCache(config.prefix_cache_bytes, config.tokens_per_block)
        self._adapters = AdapterCache(runner.lora, config.cached_adapters)
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, request_id: str, inputs: Inputs, sender: ResponseSender) -> None:
        try:
            request = EngineRequest.read(inputs, self._config)
            adapter = self._adapters.for_request(inputs)
        except InvalidInputs as refusal:
            sender.fail(str(refusal))
            return
        guide = self._guides.new(request.grammar) if request.grammar else None
        with self._changed:
            self._sequences.append(RunningSequence(request_id, request, sender, guide, adapter))
        if guide:
            guide.add_done_callback(lambda _: self._wake())
        self._wake()

    def stop(self, request_id: str) -> None:
        with self._changed:
            for sequence in self._sequences:
                sequence.stop_requested |= sequence.request_id == request_id

    def close(self) -> None:
        self._closed = True
        self._wake()
        self._thread.join()
        self._guides.close()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify()

    @torch.inference_mode()
    def _run(self) -> None:
        while sequences := self._wait_for_sequences():
            for sequence in sequences:
                with _failing_alone(sequence):
                    self._start_or_stop(sequence)
            if running := [sequence for sequence in sequences if not sequence.ended][:MAX_RUNNING]:
                self._step(running)
            for sequence in sequences:
                if sequence.ended:
                    # Prefix caching is optional, so ignore torch's out-of-memory RuntimeError.
                    with suppress(RuntimeError):
                        sequence.keep_cache(self._prefixes)

    def _wait_for_sequences(self) -> list[RunningSequence]:
        """Block until some sequences are ready to run. Returns [] once the engine is closed."""
        with self._changed:
            self._sequences = [sequence for sequence in self._sequences if not sequence.ended]
            while not self._closed:
                if ready := [sequence for sequence in self._sequences if sequence.ready]:
                    return ready
                self._changed.wait()
            return []

    def _start_or_stop(self, sequence: RunningSequence) -> None:
        if sequence.stop_requested or sequence.sender.is_cancelled():
            cause = "stopped" if sequence.stop_requested else "cancelled"
            count = len(sequence.generated())
            self._log(f"Request {sequence.request_id!r} was {cause} after {count} ids.")
            sequence.end()
        elif not sequence.begun:
            sequence.begin(self._prefixes, self._config.fast_forward)

    def _step(self, sequences: list[RunningSequence]) -> None:
        segments = _schedule(sequences)
        scored = {sequence.cache for sequence in segments if sequence.needs_all_logits}
        try:
            logits = self._runner.forward(list(segments.values()), scored)
        except Exception as error:  # The engine must survive a pass that runs out of memory.
            for sequence in segments:
                sequence.fail(f"The forward pass failed: {error!r}")
            return
        for sequence, its_logits in zip(segments, logits, strict=True):
            if sequence.cache in scored:
                sequence.sender.add_logits("context_logits", its_logits)
            if not sequence.uncached():
                with _failing_alone(sequence):
                    sequence.advance(its_logits[-1])


@contextmanager
def _failing_alone(sequence: RunningSequence) -> Iterator[None]:
    """On an exception, such as a bad grammar, fail one sequence and not the whole batch."""
    try:
        yield
    except Exception as error:
        sequence.fail(f"The request cannot continue: {error!r}")


def _schedule(sequences: list[RunningSequence]) -> dict[RunningSequence, Segment]:
    """Choose the next forward pass's tokens, shortest input first, so prefill delays no decode."""
    segments: dict[RunningSequence, Segment] = {}
    room = TOKENS_PER_PASS
    for sequence in sorted(sequences, key=lambda sequence: len(sequence.uncached())):
        ids = sequence.uncached()
        if ids := ids[: room if sequence.uncached_prompt_tokens() > room else MAX_FORCED_TOKENS]:
            segments[sequence] = (sequence.cache, ids)
            room = max(room - len(ids), 0)
    return segments
