"""TensorRT-LLM's engine model: token ids in, token ids out."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gateway.config.settings import BackendSettings
from gateway.errors import InvalidRequest, SetupError, Unsupported
from gateway.request import GenerateRequest, Ids, Request, Rules, ScoreRequest
from gateway.tokenizer import Tokenizer
from gateway.triton.chunks import IdChunk, PromptChunk
from gateway.triton.dialects import tensorrt
from gateway.triton.dialects.base import BackendStops, EncodedRequest, spellings
from gateway.triton.logits import token_scores
from gateway.triton.responses import MalformedResponse, Response
from gateway.triton.tensors import NUMPY_TYPES, Signature

# TensorRT-LLM's C++ backend fails a request that lacks output_ids or sequence_length.
OUTPUTS = ["output_ids", "sequence_length"]
PADDING = -1
REUSED_BLOCKS = "kv_cache_reused_blocks"
# The engine's output tensor of logits that each kind of log probability is computed from.
LOGITS = {"top_logprobs": "generation_logits", "prompt_logprobs": "context_logits"}
# The input that asks for KV cache reuse statistics, by its current name and by its name in v0.17.
ASKS_FOR_REUSE = ("return_perf_metrics", "return_kv_cache_reuse_stats")


class Engine(tensorrt.TensorRt):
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
        # Ask how much of the prompt was in the KV cache, if the answer can be turned into tokens.
        asks = signature.declared({signature.first_declared(*ASKS_FOR_REUSE): True})
        is_usable = signature.tokens_per_block and REUSED_BLOCKS in signature.outputs
        self._reuse_input = asks if is_usable else {}
        self._stop_request = None
        if "stop" in signature.inputs:
            inputs = self._required_inputs((0,), 1, self.streams) | {"stop": True}
            self._stop_request = signature.request(inputs, OUTPUTS)

    def can_resume(self, request: GenerateRequest) -> bool:
        return not request.grammar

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
        # A logit bias tensor of the wrong length could fail every request on the engine.
        if ability == "logit_bias" and not self.signature.vocab_size:
            return "it needs the engine's vocabulary size, which --engine-config gives"
        if logits := LOGITS.get(ability):
            if not self.served.max_logits_mib:
                return "it needs the engine's logits, which --max-logits-mib turns on"
            if getattr(self.signature.build, f"lacks_{logits}"):
                return f"its engine was built without --gather_{logits}"
        return None

    def check(self, request: Request) -> None:
        super().check(request)
        if isinstance(request, ScoreRequest):
            tokens = len(request.prompt_ids)
            self._check_logits_fit("prompt_logprobs", tokens, "the prompt's length")
        elif isinstance(request, GenerateRequest):
            # The engine reserves memory for the logits of the whole token limit.
            if request.top_logprobs:
                self._check_logits_fit("top_logprobs", request.rules.max_new_tokens, "max_tokens")
            if (bias := request.logit_bias) and max(bias) >= (self.signature.vocab_size or 0):
                raise InvalidRequest(f"logit_bias has the id {max(bias)}, which the engine lacks.")

    def _check_logits_fit(self, ability: str, tokens: int, counted: str) -> None:
        if (most := self.max_scored_tokens(LOGITS[ability])) and tokens > most:
            raise Unsupported(
                ability,
                f"needs {counted} to be at most {most} on this model (--max-logits-mib), and it is "
                f"{tokens}.",
            )

    def _encode(self, request: GenerateRequest, stops: BackendStops) -> EncodedRequest:
        logits = LOGITS["top_logprobs"] if request.top_logprobs else None
        message = self._message(request, stops, self.streams, logits)
        read, has_logits = partial(self._read, request), bool(logits)
        return EncodedRequest(message, self._stop_request, read, stops.words, has_logits=has_logits)

    def _encode_scoring(self, request: ScoreRequest) -> EncodedRequest:
        one_token = GenerateRequest(
            prompt_ids=request.prompt_ids,
            prompt_text=None,
            rules=Rules(max_new_tokens=1),
            adapter=request.adapter,
        )
        message = self._message(one_token, BackendStops(), False, LOGITS["prompt_logprobs"])
        read = partial(self._read_scores, request)
        return EncodedRequest(message, self._stop_request, read, has_logits=True)

    def _message(
        self, request: GenerateRequest, stops: BackendStops, streams: bool, logits: str | None
    ) -> Any:
        """Build the engine's gRPC request. `logits` names the logits output to ask for, if any."""
        bad_words = map(self.tokenizer.encode, spellings(request.bad_words))
        inputs = self._required_inputs(request.prompt_ids, request.rules.max_new_tokens, streams)
        inputs |= {
            "embedding_bias": self._bias(request.logit_bias) if request.logit_bias else None,
            f"return_{logits}": True if logits else None,
            "end_id": stops.end_id,
            "stop_words_list": _word_list(stops.words),
            "bad_words_list": _word_list([tuple(ids) for ids in bad_words if ids]),
            "return_log_probs": request.logprobs or None,
            **tensorrt.decoding_inputs(self.signature, request, "runtime_"),
            **self._reuse_input,
        }
        logprobs = "output_log_probs" if request.logprobs else None
        reuse = REUSED_BLOCKS if self._reuse_input else None
        return self.signature.request(inputs, [*OUTPUTS, *filter(None, (logprobs, reuse, logits))])

    def _bias(self, biases: Mapping[int, float]) -> NDArray[np.float32]:
        dense = np.zeros(self.signature.vocab_size or 0, np.float32)
        dense[list(biases)] = list(biases.values())
        return dense

    def _required_inputs(
        self, prompt_ids: Sequence[int], limit: int, streams: bool
    ) -> dict[str, Any]:
        inputs = {"input_ids": prompt_ids, "request_output_len": limit}
        inputs |= self.signature.declared({"input_lengths": len(prompt_ids)})
        unstreamed = {"streaming": False, "exclude_input_in_output": True}
        return inputs | ({"streaming": True} if streams else self.signature.declared(unstreamed))

    def _read(self, request: GenerateRequest, response: Response) -> IdChunk:
        output = response.numbers("output_ids", "INT32")
        if output is None:
            if response.outputs:
                raise MalformedResponse("output_ids is missing")
            return IdChunk((), final=response.final)
        # When streaming, count the ids by the length of output_ids, because in v0.9 sequence_length
        # leaves out this response's ids.
        ids = output.tolist()
        if not self.streams:
            [length, *_] = response.numbers("sequence_length", "INT32") or [len(ids)]
            ids = ids[len(request.prompt_ids) if self._echoes else 0 : length]
        while ids and ids[-1] == PADDING:
            ids.pop()
        if ids and min(ids) < 0:
            raise MalformedResponse(f"output_ids holds the negative token id {min(ids)}")
        logprobs = _last_logprobs(response, len(ids)) if request.logprobs and ids else None
        chunk = IdChunk(ids, logprobs, response.final, not self.streams)
        if request.top_logprobs and ids:
            # Unstreamed, the logits have a row for each token of the limit, generated or not.
            new_rows = slice(-len(ids), None) if self.streams else slice(len(ids))
            logits = self._logits(response, "top_logprobs")[new_rows]
            scores = token_scores(logits, ids, request.top_logprobs)
            # The engine's own log probabilities come after the temperature, and would disagree
            # with those of the alternatives.
            chunk.logprobs = [score.logprob for score in scores]
            chunk.top_logprobs = [score.top_logprobs for score in scores]
        if self._reuse_input:
            chunk.cached_tokens = self._cached_tokens(response, request)
        return chunk

    def _read_scores(self, request: ScoreRequest, response: Response) -> PromptChunk:
        # Row n of the prompt's logits predicts token n + 1, so the first token has no score.
        logits, ids = self._logits(response, "prompt_logprobs")[:-1], request.prompt_ids[1:]
        scores = token_scores(logits, ids, request.top_logprobs)
        return PromptChunk(scores, cached_tokens=self._cached_tokens(response, request))

    def _logits(self, response: Response, ability: str) -> NDArray[Any]:
        """An output of logits as a matrix, without the columns that only pad the vocabulary."""
        return response.rows(LOGITS[ability])[:, : self.signature.vocab_size]

    def _cached_tokens(self, response: Response, request: Request) -> int | None:
        if (blocks := response.count(REUSED_BLOCKS)) is None:
            return None
        # The engine counts a partly reused KV block as whole, but never reuses the last prompt
        # token.
        return min(blocks * (self.signature.tokens_per_block or 0), len(request.prompt_ids) - 1)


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
