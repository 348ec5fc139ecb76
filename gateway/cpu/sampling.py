"""Sampling a sequence's next token from its logits, in the CPU engine."""

from math import inf

import numpy as np
import torch
from torch import Tensor

from gateway.cpu.request import EngineRequest

MIN_TEMPERATURE = 1e-6  # Dividing the logits by a lower temperature would overflow.


class Sampler:
    """Applies one request's bias, temperature, penalties and bans, and samples with its seed."""

    def __init__(self, request: EngineRequest) -> None:
        self._request = request
        # torch's own generator would use only the low 32 bits of the seed.
        self._random = np.random.default_rng(request.seed)

    def scores(self, logits: Tensor, sequence: list[int]) -> Tensor:
        """Apply bias, temperature, penalties and bans to logits. `sequence` includes the prompt."""
        request = self._request
        if request.bias is not None:
            logits = logits + torch.tensor(request.bias)
        scores = logits / max(request.temperature, MIN_TEMPERATURE)
        if request.repetition_penalty != 1 or request.presence_penalty or request.frequency_penalty:
            seen, counts = torch.tensor(sequence).unique(return_counts=True)  # type: ignore[no-untyped-call]
            theirs, penalty = scores[seen], request.repetition_penalty
            theirs = torch.where(theirs > 0, theirs / penalty, theirs * penalty)
            scores[seen] = theirs - request.presence_penalty - request.frequency_penalty * counts
        for *start, last in request.bad_words:
            if not start or sequence[-len(start) :] == start:
                scores[last] = -inf
        if request.end_id is not None and len(sequence) - len(request.prompt) < request.minimum:
            scores[request.end_id] = -inf
        return scores

    def choose(self, scores: Tensor) -> int:
        request = self._request
        if request.top_k == 1:
            return int(scores.argmax())
        if request.top_k == 0 and request.top_p == 1:
            return self._draw(scores.softmax(0))
        best, ids = scores.topk(min(request.top_k or len(scores), len(scores)))
        chances = best.softmax(0)
        nucleus = chances[chances.cumsum(0) - chances < request.top_p]
        return int(ids[self._draw(nucleus)])

    def _draw(self, weights: Tensor) -> int:
        totals = weights.double().cumsum(0)
        return int(torch.searchsorted(totals, totals[-1] * self._random.random(), right=True))
