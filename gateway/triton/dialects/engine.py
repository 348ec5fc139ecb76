"""TensorRT-LLM's engine model: token ids in, token ids out."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gateway.config.settings import BackendSettings
from gateway.errors import InvalidRequest, SetupError
from gateway.request import GrammarEngine, Ids, Request
from gateway.tokenizer import Tokenizer
from gateway.triton.dialects import tensorrt
from gateway.triton.dialects.base import BackendRequest, Dialect, EncodedRequest, IdChunk, spellings
from gateway.triton.logits import token_scores
from gateway.triton.responses import MalformedResponse, Response
from gateway.triton.tensors import NUMPY_TYPES, Signature

# TensorRT-LLM's C++ backend fails a request that lacks output_ids or sequence_length.
OUTPUTS = ["output_ids", "sequence_length"]
PADDING = -1
REUSED_BLOCKS = "kv_cache_reused_blocks"
LOGITS = {"top_logprobs": "generation_logits", "prompt_logprobs": "context_logits"}  # By ability.
ASKS_FOR_REUSE = ("return_perf_metrics", "return_kv_cache_reuse_stats")  # The second is v0.17's.


class Engine(Dialect):
    """The `tensorrt_llm` model of TensorRT-LLM's C++ or Python backend."""

    name = "engine"
    title = "TensorRT-LLM's engine model"
    identified_by: ClassVar = {"input_ids", "request_output_len"}
    supports: ClassVar = tensorrt.SUPPORTS | {
        "token_id_prompts": [],
        "stop_token_ids": ["stop_words_list"],
        "ignore_eos": [],
        "special_tokens": [],
        "sampling": ["runtime_top_p"],
        "bad_words": ["bad_words_list"],
        "logit_bias": ["embedding_bias"],
        "logprobs": ["return_log_probs"],
        "top_logprobs": ["return_generation_logits"],
        "prompt_logprobs": ["return_context_logits"],
    }
    can_resume = takes_adapter_weights = True

    def __init__(
        self, signature: Signature, tokenizer: Tokenizer, settings: BackendSettings
    ) -> None:
        if tokenizer.decoding_error:
            raise SetupError(tokenizer.decoding_error)
        super().__init__(signature, tokenizer, settings)
        # Unstreamed output starts with the prompt, unless exclude_input_in_output is set, either as
        # an input or as a config parameter.
        exclude = "exclude_input_in_output"
        self._echoes = not (exclude in signature.inputs or signature.is_set(exclude))
        # The input that asks how much of the prompt was cached, if the answer can be used.
        self._reuse_input: dict[str, bool] = {}
        if signature.tokens_per_block and REUSED_BLOCKS in signature.outputs:
            self._reuse_input = signature.declared(
                {signature.first_declared(*ASKS_FOR_REUSE): True}
            )
        self._stop_request = None
        if "stop" in signature.inputs:
            self._stop_request = signature.request(
                "", self._required_inputs((0,), 1, self.streams) | {"stop": True}, OUTPUTS
            )

    @property
    def release(self) -> str:
        return tensorrt.release(self.signature)

    @property
    def grammar_engine(self) -> GrammarEngine:
        return tensorrt.grammar_engine(self.signature)

    def max_scored_tokens(self, logits: str) -> int | None:
        if not self.served.max_logits_mib or logits not in self.signature.outputs:
            return None
        width = self.signature.vocab_size or self.tokenizer.vocab_size
        row_bytes = width * np.dtype(NUMPY_TYPES[self.signature.outputs[logits]]).itemsize
        return max(self.served.max_logits_mib * 2**20 // row_bytes, 1)

    def _why_missing(self, ability: str) -> str | None:
        if ability == "grammar":
            return tensorrt.why_no_guides(self.signature)
        if reason := super()._why_missing(ability):
            return reason
        if ability == "logprobs" and tensorrt.normalizes_logprobs(self.signature):
            return (
                "its engine would give every greedy token a log probability of 0, until the "
                "parameter normalize_log_probs is set to false in its Triton config"
            )
        # A bias of the wrong length could fail every request on the engine.
        if ability == "logit_bias" and not self.signature.vocab_size:
            return "it needs the engine's vocabulary size, which --engine-config gives"
        if logits := LOGITS.get(ability):
            if not self.served.max_logits_mib:
                return "it needs the engine's logits, which --max-logits-mib turns on"
            if getattr(self.signature.build, f"lacks_{logits}"):
                return f"its engine was built without --gather_{logits}"
        return None

    def _encode(self, backend_request: BackendRequest) -> EncodedRequest:
        request, signature = backend_request.request, self.signature
        bad_words = map(self.tokenizer.encode, spellings(request.bad_words))
        streams, logits = (
            self.streams and request.prompt_logprobs is None,
            self._logits_for(request),
        )
        inputs = self._required_inputs(
            request.prompt_ids, request.rules.max_new_tokens, streams
        ) | {
            "embedding_bias": self._bias(request.logit_bias) if request.logit_bias else None,
            **{f"return_{name}": True for name in logits},
            "end_id": backend_request.end_id,
            "stop_words_list": _word_list(backend_request.stop_words),
            "bad_words_list": _word_list([tuple(ids) for ids in bad_words if ids]),
            "return_log_probs": request.logprobs or None,
            **tensorrt.decoding_inputs(signature, request, "runtime_"),
            **self._reuse_input,
        }
        outputs = [*OUTPUTS, "output_log_probs"] if request.logprobs else OUTPUTS
        if self._reuse_input:
            outputs = [*outputs, REUSED_BLOCKS]
        return EncodedRequest(
            signature.request(backend_request.id, inputs, [*outputs, *logits]),
            self._stop_request,
            lambda response: self._read(response, request, streams),
            backend_request.stop_words,
            has_logits=bool(logits),
        )

    def _logits_for(self, request: Request) -> list[str]:
        """The outputs of logits that a request needs. Raises if they would be too large."""
        needed = {}
        if request.top_logprobs:  # The engine sets memory aside for the whole limit.
            needed["top_logprobs"] = request.rules.max_new_tokens, "max_tokens"
        if request.prompt_logprobs is not None:
            needed["prompt_logprobs"] = len(request.prompt_ids), "the prompt's length"
        for ability, (tokens, what) in needed.items():
            if (most := self.max_scored_tokens(LOGITS[ability])) and tokens > most:
                raise InvalidRequest(
                    f"{request.field_names.get(ability, ability)} needs {what} to be at most "
                    f"{most} on this model (--max-logits-mib), and it is {tokens}."
                )
        return [LOGITS[ability] for ability in needed]

    def _bias(self, biases: Mapping[int, float]) -> NDArray[np.float32]:
        dense = np.zeros(self.signature.vocab_size or 0, np.float32)
        if max(biases) >= len(dense):
            raise InvalidRequest(f"logit_bias has the id {max(biases)}, which the engine lacks.")
        dense[list(biases)] = list(biases.values())
        return dense

    def _required_inputs(
        self, prompt_ids: Sequence[int], limit: int, streams: bool
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": prompt_ids, "request_output_len": limit}
        inputs |= self.signature.declared({"input_lengths": len(prompt_ids)})
        if streams:
            return inputs | {"streaming": True}
        return inputs | self.signature.declared(
            {"streaming": False, "exclude_input_in_output": True}
        )

    def _read(self, response: Response, request: Request, streams: bool) -> IdChunk:
        output = response.numbers("output_ids", "INT32")
        if output is None:
            if response.outputs:
                raise MalformedResponse("output_ids is missing")
            return IdChunk((), final=response.final)
        # When streaming, use the tensor's own length, because in v0.9 sequence_length does not
        # count this response's ids.
        ids = output.tolist()
        if not streams:
            [length, *_] = response.numbers("sequence_length", "INT32") or [len(ids)]
            ids = ids[len(request.prompt_ids) if self._echoes else 0 : length]
        while ids and ids[-1] == PADDING:
            ids.pop()
        if ids and min(ids) < 0:
            raise MalformedResponse(f"output_ids holds the negative token id {min(ids)}")
        logprobs = _last_logprobs(response, len(ids)) if request.logprobs and ids else None
        chunk = IdChunk(ids, logprobs, response.final, not streams)
        if request.top_logprobs or request.prompt_logprobs is not None:
            self._add_scores(chunk, response, request)
        if self._reuse_input and (blocks := response.count(REUSED_BLOCKS)) is not None:
            # A partly matched block counts as whole, and the last token is never reused.
            tokens = blocks * (self.signature.tokens_per_block or 0)
            chunk.cached_tokens = min(tokens, len(request.prompt_ids) - 1)
        return chunk

    def _add_scores(self, chunk: IdChunk, response: Response, request: Request) -> None:
        def rows(name: str) -> NDArray[Any]:
            return response.rows(name)[:, : self.signature.vocab_size]  # The rest is padding.

        if request.prompt_logprobs is not None:  # Each row predicts the token after its own.
            logits, ids = rows("context_logits")[:-1], request.prompt_ids[1:]
            chunk.prompt_scores = token_scores(logits, ids, request.prompt_logprobs)
        if request.top_logprobs and (count := len(chunk.ids)):
            # Unstreamed, there is a row for each token of the limit.
            logits = rows("generation_logits")[slice(count) if chunk.whole else slice(-count, None)]
            scores = token_scores(logits, chunk.ids, request.top_logprobs)
            # The engine's own figures come after the temperature, and would disagree with the rest.
            chunk.logprobs = [score.logprob for score in scores]
            chunk.top_logprobs = [score.top_logprobs for score in scores]


def _last_logprobs(response: Response, count: int) -> Sequence[float]:
    """The log probabilities of the new ids. Each response repeats those of all earlier ids too."""
    so_far = response.numbers("output_log_probs", "FP32") or ()
    if len(so_far) < count:
        raise MalformedResponse(f"output_log_probs has {len(so_far)} values for {count} ids")
    return list(so_far[-count:])


def _word_list(words: Sequence[Ids]) -> list[list[int]] | None:
    """TensorRT-LLM's word list tensor: row 0 has all the ids, and row 1 each word's end offset."""
    joined = [token_id for word in words for token_id in word]
    ends = list(accumulate(map(len, words)))
    return [joined, ends + [PADDING] * (len(joined) - len(ends))] if words else None
