"""Logits processors that apply a guide in a decoding loop.

Each call is given all the ids generated so far, so the loop may backtrack or skip ahead.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from gateway.guides.guide import Guide, IllegalToken
from gateway.guides.instructions import Generate, Write

Scores = TypeVar("Scores")  # The logits, as a numpy array or a torch tensor.


class GuideLogitsProcessor:
    """Sets the logits of the tokens that a guide forbids to minus infinity, for one sequence."""

    def __init__(self, guide: Guide) -> None:
        self._guide = guide

    def __call__(self, generated_ids: Iterable[int], scores: Scores) -> Scores:
        self._guide.move_to(generated_ids)
        masked: Scores = _masked(scores, [self._guide.next_instruction()])
        return masked


class FastForward:
    """Returns the tokens that a guide forces next, which can be appended without a forward pass."""

    def __init__(self, guide: Guide) -> None:
        self._guide = guide

    def __call__(self, generated_ids: Iterable[int]) -> list[int]:
        self._guide.move_to(generated_ids)
        instruction = self._guide.next_instruction()
        return instruction.tokens if isinstance(instruction, Write) else []


class BatchLogitsProcessor:
    """A logits processor for one call of transformers' `generate`, with a guide for each row."""

    def __init__(self, guide: Guide) -> None:
        self._guide = guide.copy()
        self._prompts: list[list[int]] = [[]]
        self._rows: list[Guide] = []

    def __call__(self, input_ids: Any, scores: Scores) -> Scores:
        sequences: list[list[int]] = input_ids.tolist()
        start = len(self._prompts[0])
        if not self._rows or [ids[:start] for ids in sequences] != self._prompts:
            self._prompts, start = sequences, len(sequences[0])
            self._rows = [self._guide.copy() for _ in sequences]
        rows = zip(self._rows, sequences, strict=True)
        masked: Scores = _masked(scores, [_instruction(row, ids[start:]) for row, ids in rows])
        return masked


def _instruction(guide: Guide, generated_ids: list[int]) -> Write | Generate:
    try:
        guide.move_to(generated_ids)
    except IllegalToken:  # The batch row has finished and is being padded, or is a dropped beam.
        return Write([guide.eos_token_id])
    return guide.next_instruction()


def _masked(scores: Any, instructions: list[Write | Generate]) -> Any:
    masks = [instruction.mask(scores.shape[-1]) for instruction in instructions]
    banned = ~np.stack(masks).reshape(tuple(scores.shape))
    if isinstance(scores, np.ndarray):
        return np.where(banned, scores.dtype.type(-np.inf), scores)
    return scores.masked_fill(scores.new_tensor(banned).bool(), -np.inf)
