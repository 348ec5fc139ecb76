"""Reading the responses of Triton's vLLM backend, as text, as token ids or as an embedding."""

import json
from collections.abc import Sequence, Set
from contextlib import suppress

import numpy as np
import orjson

from gateway.request import GenerateRequest, TopLogprobs
from gateway.triton.chunks import IdChunk, PromptChunk, TextChunk
from gateway.triton.dialects.text import TextReader, finish_reason
from gateway.triton.responses import MalformedResponse, Response


class VllmTextReader(TextReader):
    """Reads vLLM's text, and takes the EOS token out of vLLM's count of generated tokens."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        super().__init__()
        self._stops = tuple(stop.encode() for stop in stop_strings)
        self._tail, self._tail_size = b"", max(map(len, self._stops), default=0)

    def __call__(self, response: Response) -> TextChunk:
        chunk = super().__call__(response)
        recent = self._tail + chunk.text
        self._tail = recent[-self._tail_size :] if self._stops else b""
        # vLLM gives the same finish reason for EOS and for a stop string.
        ends_at_eos = chunk.reason == "eos_token" and not any(s in recent for s in self._stops)
        if ends_at_eos and chunk.tokens:
            chunk.tokens -= 1
        return chunk


def read_ids(request: GenerateRequest, unknown_end_ids: Set[int], response: Response) -> IdChunk:
    """Read token ids from vLLM's `logprobs` output.

    That is a JSON list with an object for each new token. The object's first key is the sampled
    token's id, and its other keys are the most likely tokens, which may include the sampled one.
    """
    reason = finish_reason(response)
    candidates = _candidates(response) if response.outputs else []
    if reason == "eos_token" and candidates and candidates[-1][0][0] in unknown_end_ids:
        candidates.pop()
    chunk = IdChunk([sampled[0] for sampled, *_ in candidates], final=response.final)
    chunk.reason, chunk.prompt_tokens = reason, response.count("num_input_tokens")
    if request.logprobs:
        chunk.logprobs = [sampled[1] for sampled, *_ in candidates]
    if count := request.top_logprobs:
        chunk.top_logprobs = [
            tuple(sorted(tokens, key=lambda token: -token[1])[:count]) for tokens in candidates
        ]
    return chunk


def read_embedding(response: Response) -> PromptChunk:
    """Read the only response to an embedding request, whose text is a JSON list of numbers."""
    with suppress(ValueError, TypeError):
        vector = np.array(orjson.loads(response.text("text_output") or b""), np.float32)
        if vector.ndim == 1 and np.isfinite(vector).all():
            return PromptChunk(embedding=vector)
    raise MalformedResponse("text_output is not an embedding")


def _candidates(response: Response) -> list[TopLogprobs]:
    """For each new token, the ids and log probabilities that vLLM lists, the sampled one first."""
    try:
        # Parse with the json module and not orjson, because vLLM writes the non-standard -Infinity.
        listed = json.loads(response.text("logprobs") or b"null")
        candidates = [
            tuple((int(token_id), float(entry["logprob"])) for token_id, entry in token.items())
            for token in listed
        ]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise MalformedResponse("the output tensor logprobs does not list token ids") from error
    if not all(tokens and tokens[0][0] >= 0 for tokens in candidates):
        raise MalformedResponse("the output tensor logprobs lacks the id of a sampled token")
    return candidates
