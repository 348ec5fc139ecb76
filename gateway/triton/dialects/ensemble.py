"""TensorRT-LLM's `ensemble` and `tensorrt_llm_bls` models: text in, text out."""

from typing import ClassVar

from gateway.triton.dialects import tensorrt
from gateway.triton.dialects.base import BackendRequest, Dialect, EncodedRequest, TextChunk
from gateway.triton.dialects.text import TextReader, report_tensors
from gateway.triton.responses import Response


class Ensemble(Dialect):
    """A model that wraps the token-id engine model in a tokenizer and a detokenizer."""

    name = "ensemble"
    title = "TensorRT-LLM's ensemble or BLS model"
    identified_by: ClassVar = {"text_input", "max_tokens"}
    supports: ClassVar = tensorrt.SUPPORTS | {"sampling": ["top_p"], "bad_words": ["bad_words"]}
    decodes_each_token_alone = True

    @property
    def release(self) -> str:
        return tensorrt.release(self.signature)

    def _encode(self, backend_request: BackendRequest) -> EncodedRequest:
        request, signature = backend_request.request, self.signature
        # The model takes only one end id, so further end ids are sent as stop words, in text.
        further_ends = [(i,) for i in self.tokenizer.end_ids if (i,) in backend_request.stop_words]
        stops = [self.tokenizer.piece(i).decode(errors="replace") for (i,) in further_ends]
        inputs, outputs = report_tensors(signature)
        inputs |= tensorrt.decoding_inputs(signature, request, "")
        inputs |= {
            "text_input": request.prompt_text,
            "max_tokens": request.rules.max_new_tokens,
            "bad_words": tensorrt.spellings(request.bad_words) or None,
        }
        inputs |= signature.declared(
            {
                "stream": self.streams,
                "exclude_input_in_output": True,
                "end_id": backend_request.end_id,
                "stop_words": [*backend_request.stop_strings, *stops] or None,
            }
        )
        may_echo = not (self.streams or "exclude_input_in_output" in signature.inputs)
        reader = _Reader(
            request.rules.max_new_tokens,
            cumulative=signature.is_set("accumulate_tokens"),
            echo=(request.prompt_text or "") if may_echo else "",
        )
        return EncodedRequest(signature.request(backend_request.id, inputs, outputs), None, reader)


class _Reader(TextReader):
    """Infers a `length` finish, which these models do not report, by counting responses.

    Each response that has text stands for at least one token.
    """

    def __init__(self, limit: int, *, cumulative: bool, echo: str) -> None:
        super().__init__(cumulative=cumulative, echo=echo)
        self._left = limit

    def __call__(self, response: Response) -> TextChunk:
        chunk = super().__call__(response)
        self._left -= bool(chunk.text)
        if self._left <= 0:
            chunk.reason = "length"
        return chunk
