"""What one of Triton's responses says, in the same terms for every kind of backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from gateway.request import FinishReason, TokenScore, TopLogprobs


@dataclass(slots=True)
class IdChunk:
    """The newly generated token ids in one Triton response."""

    ids: Sequence[int]
    logprobs: Sequence[float] | None = None
    final: bool = False
    whole: bool = False  # True for the only response of a model that does not stream.
    reason: FinishReason | None = None
    prompt_tokens: int | None = None
    top_logprobs: Sequence[TopLogprobs] = ()
    cached_tokens: int | None = None  # How much of the prompt the backend found in its KV cache.


@dataclass(slots=True)
class TextChunk:
    """The new text in one Triton response, with any finish reason and token counts that it has."""

    text: bytes
    final: bool
    reason: FinishReason | None = None
    tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None


@dataclass(slots=True)
class PromptChunk:
    """The only response to a request that generates nothing: a prompt's scores or its embedding."""

    scores: Sequence[TokenScore] = ()
    embedding: NDArray[Any] | None = None
    final: bool = True
    cached_tokens: int | None = None


Chunk = IdChunk | TextChunk | PromptChunk
