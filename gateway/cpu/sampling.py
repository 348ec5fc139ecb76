"""Choosing one sequence's next token."""

from math import inf

import torch
from torch import Tensor

from gateway.cpu.order import Order

LEAST_TEMPERATURE = 1e-6  # Dividing by less would overflow the logits.


class Sampler:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._random = torch.Generator().manual_seed(order.seed)

    def scores(self, logits: Tensor, sequence: list[int]) -> Tensor:
        """`sequence` is the prompt and all that has been generated."""
        order = self._order
        scores = logits / max(order.temperature, LEAST_TEMPERATURE)
        if order.repetition_penalty != 1 or order.presence_penalty or order.frequency_penalty:
            seen, counts = torch.tensor(sequence).unique(return_counts=True)  # type: ignore[no-untyped-call]
            theirs, penalty = scores[seen], order.repetition_penalty
            theirs = torch.where(theirs > 0, theirs / penalty, theirs * penalty)
            scores[seen] = theirs - order.presence_penalty - order.frequency_penalty * counts
        for *start, last in order.bad_words:
            if not start or sequence[-len(start) :] == start:
                scores[last] = -inf
        if order.end_id is not None and len(sequence) - len(order.prompt) < order.minimum:
            scores[order.end_id] = -inf
        return scores

    def choose(self, scores: Tensor) -> int:
        order = self._order
        if order.top_k == 1:
            return int(scores.argmax())
        if order.top_k == 0 and order.top_p == 1:
            return self._draw(scores.softmax(0))
        best, ids = scores.topk(min(order.top_k or len(scores), len(scores)))
        chances = best.softmax(0)
        nucleus = chances[chances.cumsum(0) - chances < order.top_p]
        return int(ids[self._draw(nucleus)])

    def _draw(self, weights: Tensor) -> int:
        return int(torch.multinomial(weights, 1, generator=self._random))
