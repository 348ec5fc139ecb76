"""TensorRT-LLM's `ensemble` and `tensorrt_llm_bls` models: text in, text out."""

from typing import Any, ClassVar

from gateway.request import GrammarEngine
from gateway.triton.dialects import tensorrt
from gateway.triton.dialects.base import (
    BackendRequest,
    Dialect,
    EncodedRequest,
    TextChunk,
    spellings,
)
from gateway.triton.dialects.text import TextReader, report_tensors
from gateway.triton.responses import Response


class Ensemble(Dialect):
    """A model that wraps the token-id engine model in a tokenizer and a detokenizer."""

    name = "ensemble"
    title = "TensorRT-LLM's ensemble or BLS model"
    identified_by: ClassVar = {"text_input", "max_tokens"}
    supports: ClassVar = tensorrt.SUPPORTS | {"sampling": ["top_p"], "bad_words": ["bad_words"]}
    decodes_each_token_alone = takes_adapter_weights = True

    @classmethod
    def wrapped_models(cls, config: Any) -> list[str]:
        if steps := config.ensemble_scheduling.step:
            return [step.model_name for step in steps]
        parameters = {key: value.string_value for key, value in config.parameters.items()}
        name = parameters.get("tensorrt_llm_model_name", "")
        return [name if tensorrt.is_filled_in(name) else "tensorrt_llm"]

    @property
    def release(self) -> str:
        return tensorrt.release(self.signature)

    @property
    def grammar_engine(self) -> GrammarEngine:
        return tensorrt.grammar_engine(self.signature.engine or self.signature)

    def _why_missing(self, ability: str) -> str | None:
        if (reason := super()._why_missing(ability)) or ability != "grammar":
            return reason
        if self.signature.engine is None:
            return "the engine model behind it, which does the guided decoding, was not found"
        return tensorrt.why_no_guides(self.signature.engine)

    def _encode(self, backend_request: BackendRequest) -> EncodedRequest:
        request, signature = backend_request.request, self.signature
        limit = request.rules.max_new_tokens
        # Streamed text loses spaces and characters, and unstreamed text does not. But releases
        # that cannot exclude the prompt put it, imperfectly decoded, before unstreamed text.
        can_exclude_prompt = "exclude_input_in_output" in signature.inputs
        streams = self.streams and (request.streamed or not can_exclude_prompt)
        inputs, outputs = report_tensors(signature)
        if not streams and "num_output_tokens" not in outputs and self._returns_logprobs():
            inputs["return_log_probs"] = True  # Their number is the only count of the tokens.
            outputs.append("output_log_probs")
        inputs |= tensorrt.decoding_inputs(signature, request, "")
        inputs |= {
            "text_input": request.prompt_text,
            "max_tokens": limit,
            "bad_words": spellings(request.bad_words) or None,
        }
        inputs |= signature.declared(
            {
                "stream": streams,
                "exclude_input_in_output": True,
                "end_id": backend_request.end_id,
                "stop_words": self._stop_words(backend_request) or None,
            }
        )
        reader = _Reader(
            limit,
            cumulative=signature.is_set("accumulate_tokens"),
            echo="" if streams or can_exclude_prompt else request.prompt_text or "",
        )
        message = signature.request(backend_request.id, inputs, outputs)
        tokens_per_response = limit if self.streams and not streams else 1
        return EncodedRequest(message, None, reader, tokens_per_response=tokens_per_response)

    def _returns_logprobs(self) -> bool:
        signature = self.signature
        return "return_log_probs" in signature.inputs and "output_log_probs" in signature.outputs

    def _stop_words(self, backend_request: BackendRequest) -> list[str]:
        # The model takes only one end id, so further end ids are sent as stop words, in text.
        ends = [i for i in self.tokenizer.end_ids if (i,) in backend_request.stop_words]
        # BLS shares one partial match among its stop words, and so can mistake parts of two stops
        # for one. It still gets every end id, as the gateway cannot see those in its output.
        stops = backend_request.stop_strings[: None if self.signature.platform == "ensemble" else 1]
        return [*stops, *(self.tokenizer.piece(i).decode(errors="replace") for i in ends)]


class _Reader(TextReader):
    """Finds the token count and a `length` finish, which these models may not report.

    Unstreamed output has a log probability for each token. In a stream, each response that has
    text stands for at least one token.
    """

    def __init__(self, limit: int, *, cumulative: bool, echo: str) -> None:
        super().__init__(cumulative=cumulative, echo=echo)
        self._left = limit

    def __call__(self, response: Response) -> TextChunk:
        chunk = super().__call__(response)
        if logprobs := response.numbers("output_log_probs", "FP32"):
            chunk.tokens = len(logprobs)
        if chunk.text:
            self._left -= 1
        if self._left <= 0:
            chunk.reason = "length"
        return chunk
