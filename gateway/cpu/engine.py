"""The running batch. Requests join and leave it between forward passes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from gateway.cpu.guides import GuideCompiler
from gateway.cpu.model_runner import Feed, ModelRunner
from gateway.cpu.request import EngineConfig, Inputs, InvalidInputs, Request
from gateway.cpu.sequence import Client, Sequence

MAX_RUNNING = 64
# A long prompt is read over many passes, so that the other streams keep moving.
TOKENS_PER_PASS = 128
LONGEST_WRITE = 512  # Up to here, a guide's Write enters the cache in one pass, whatever the room.


class Engine:
    def __init__(
        self,
        runner: ModelRunner,
        guides: GuideCompiler,
        config: EngineConfig,
        log: Callable[[str], None],
    ) -> None:
        self._runner, self._guides, self._config, self._log = runner, guides, config, log
        self._sequences: list[Sequence] = []
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, request_id: str, inputs: Inputs, client: Client) -> None:
        try:
            request = Request.read(inputs, self._config)
        except InvalidInputs as refusal:
            client.fail(str(refusal))
            return
        guide = self._guides.new(request.grammar) if request.grammar else None
        with self._changed:
            self._sequences.append(Sequence(request_id, request, client, guide))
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
                    self._attend_to(sequence)
            if running := [sequence for sequence in sequences if not sequence.ended][:MAX_RUNNING]:
                self._step(running)

    def _wait_for_sequences(self) -> list[Sequence]:
        """Nothing, once the engine is closed."""
        with self._changed:
            self._sequences = [sequence for sequence in self._sequences if not sequence.ended]
            self._changed.wait_for(
                lambda: self._closed or any(sequence.ready for sequence in self._sequences)
            )
            return (
                [] if self._closed else [sequence for sequence in self._sequences if sequence.ready]
            )

    def _attend_to(self, sequence: Sequence) -> None:
        if sequence.stop_requested or sequence.client.is_cancelled():
            cause = "stopped" if sequence.stop_requested else "cancelled"
            self._log(
                f"Request {sequence.request_id!r} was {cause} after {len(sequence.generated())} ids."
            )
            sequence.end()
        elif not sequence.begun:
            sequence.begin(self._config.fast_forward)

    def _step(self, sequences: list[Sequence]) -> None:
        feeds = _share_a_pass(sequences)
        try:
            logits = self._runner.forward(list(feeds.values()))
        except Exception as error:  # The engine must outlive a pass that runs out of memory.
            for sequence in feeds:
                sequence.fail(f"The forward pass failed: {error!r}")
            return
        for sequence, its_logits in zip(feeds, logits, strict=True):
            if not sequence.unread():
                with _failing_alone(sequence):
                    sequence.advance(its_logits)


@contextmanager
def _failing_alone(sequence: Sequence) -> Iterator[None]:
    """For a bad grammar, say, or bans that leave no token."""
    try:
        yield
    except Exception as error:
        sequence.fail(f"The request cannot go on: {error!r}")


def _share_a_pass(sequences: list[Sequence]) -> dict[Sequence, Feed]:
    """Rows with the least to read come first, so that no stream waits for a long prompt."""
    feeds: dict[Sequence, Feed] = {}
    room = TOKENS_PER_PASS
    for sequence in sorted(sequences, key=lambda sequence: len(sequence.unread())):
        ids = sequence.unread()
        if ids := ids[: room if sequence.unread_prompt() > room else LONGEST_WRITE]:
            feeds[sequence] = (sequence.cache, ids)
            room = max(room - len(ids), 0)
    return feeds
