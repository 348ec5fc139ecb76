"""`ensemble` and `tensorrt_llm_bls`, which wrap the engine in a tokenizer and a detokenizer."""

from typing import ClassVar

from gateway.triton.dialects import tensorrt
from gateway.triton.dialects.base import BackendRequest, Dialect, EncodedRequest, TextChunk
from gateway.triton.dialects.text import TextReader, reports
from gateway.triton.responses import Response


class Ensemble(Dialect):
    name = "ensemble"
    identified_by: ClassVar = {"text_input", "max_tokens"}
    can: ClassVar = tensorrt.CAN | {"sampling": ["top_p"], "bad_words": ["bad_words"]}
    decodes_piecewise = True

    @property
    def release(self) -> str:
        return tensorrt.release(self.signature)

    def _exchange(self, job: BackendRequest) -> EncodedRequest:
        request, signature = job.request, self.signature
        # It has one end id. The others can only be stop words, which it takes as text.
        further_ends = [(i,) for i in self.tokenizer.end_ids if (i,) in job.stop_words]
        stops = [self.tokenizer.piece(i).decode(errors="replace") for (i,) in further_ends]
        inputs, outputs = reports(signature)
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
                "end_id": job.end_id,
                "stop_words": [*job.stop_strings, *stops] or None,
            }
        )
        may_echo = not (self.streams or "exclude_input_in_output" in signature.inputs)
        reader = _Reader(
            request.rules.max_new_tokens,
            cumulative=signature.is_set("accumulate_tokens"),
            echo=(request.prompt_text or "") if may_echo else "",
        )
        return EncodedRequest(signature.request(job.id, inputs, outputs), None, reader)


class _Reader(TextReader):
    """There is no finish reason, but each response with text took at least one id."""

    def __init__(self, limit: int, *, cumulative: bool, echo: str) -> None:
        super().__init__(cumulative=cumulative, echo=echo)
        self._left = limit

    def __call__(self, response: Response) -> TextChunk:
        chunk = super().__call__(response)
        self._left -= bool(chunk.text)
        if self._left <= 0:
            chunk.reason = "length"
        return chunk
