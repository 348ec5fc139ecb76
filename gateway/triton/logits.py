"""Log probabilities from whole rows of logits, which is all that TensorRT-LLM's engine returns."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway.request import TokenScore
from gateway.triton.responses import MalformedResponse


def token_scores(logits: NDArray[Any], ids: Sequence[int], top: int) -> list[TokenScore]:
    """Each token id's log probability and rank in its row of logits, with the `top` likeliest."""
    if len(logits) != len(ids) or max(ids, default=0) >= logits.shape[1]:
        raise MalformedResponse(f"logits of the shape {logits.shape} do not fit {len(ids)} ids")
    return [_score(row, token_id, top) for row, token_id in zip(logits, ids, strict=True)]


def _score(logits: NDArray[Any], token_id: int, top: int) -> TokenScore:
    if not np.isfinite(highest := logits.max()):
        raise MalformedResponse("a row of logits has no finite maximum")
    logprobs = logits.astype(np.float32) - np.float32(highest)
    logprobs -= np.log(np.exp(logprobs).sum())
    likeliest: Iterable[Any] = np.argpartition(logprobs, -top)[-top:] if top else []
    pairs = sorted(((int(i), float(logprobs[i])) for i in likeliest), key=lambda pair: -pair[1])
    rank = np.count_nonzero(logprobs > logprobs[token_id]) + 1
    return TokenScore(token_id, float(logprobs[token_id]), int(rank), tuple(pairs))
