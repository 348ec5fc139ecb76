"""TensorRT-LLM's engine model: token ids in, token ids out."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar

from gateway.errors import SetupError
from gateway.request import GrammarEngine, Ids, Request
from gateway.settings import BackendSettings
from gateway.tokenizer import Tokenizer
from gateway.triton.dialects import tensorrt
from gateway.triton.dialects.base import BackendRequest, Dialect, EncodedRequest, IdChunk, spellings
from gateway.triton.responses import MalformedResponse, Response
from gateway.triton.tensors import Signature

# TensorRT-LLM's C++ backend fails a request that lacks output_ids or sequence_length.
OUTPUTS = ["output_ids", "sequence_length"]
PADDING = -1
REUSED_BLOCKS = "kv_cache_reused_blocks"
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
        "logprobs": ["return_log_probs"],
    }
    can_resume = True

    def __init__(
        self, signature: Signature, tokenizer: Tokenizer, settings: BackendSettings
    ) -> None:
        if tokenizer.fault:
            raise SetupError(tokenizer.fault)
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
                "", self._required_inputs((0,), 1) | {"stop": True}, OUTPUTS
            )

    @property
    def release(self) -> str:
        return tensorrt.release(self.signature)

    @property
    def grammar_engine(self) -> GrammarEngine:
        return tensorrt.grammar_engine(self.signature)

    def _why_missing(self, ability: str) -> str | None:
        if ability == "grammar":
            return tensorrt.why_no_guides(self.signature)
        return super()._why_missing(ability)

    def _encode(self, backend_request: BackendRequest) -> EncodedRequest:
        request, signature = backend_request.request, self.signature
        bad_words = map(self.tokenizer.encode, spellings(request.bad_words))
        inputs = self._required_inputs(request.prompt_ids, request.rules.max_new_tokens) | {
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
            signature.request(backend_request.id, inputs, outputs),
            self._stop_request,
            lambda response: self._read(response, request),
            backend_request.stop_words,
        )

    def _required_inputs(self, prompt_ids: Sequence[int], limit: int) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": prompt_ids, "request_output_len": limit}
        inputs |= self.signature.declared({"input_lengths": len(prompt_ids)})
        if self.streams:
            return inputs | {"streaming": True}
        return inputs | self.signature.declared(
            {"streaming": False, "exclude_input_in_output": True}
        )

    def _read(self, response: Response, request: Request) -> IdChunk:
        output = response.numbers("output_ids", "INT32")
        if output is None:
            if response.outputs:
                raise MalformedResponse("output_ids is missing")
            return IdChunk((), final=response.final)
        # When streaming, use the tensor's own length, because in v0.9 sequence_length does not
        # count this response's ids.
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
        if self._reuse_input and (blocks := response.count(REUSED_BLOCKS)) is not None:
            # A partly matched block counts as whole, and the last token is never reused.
            tokens = blocks * (self.signature.tokens_per_block or 0)
            chunk.cached_tokens = min(tokens, len(request.prompt_ids) - 1)
        return chunk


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
