"""TensorRT-LLM's `ensemble` and `tensorrt_llm_bls` models: text in, text out."""

import re
from collections.abc import Sequence
from typing import ClassVar

from gateway.request import GenerateRequest, Request
from gateway.triton.chunks import TextChunk
from gateway.triton.dialects import tensorrt
from gateway.triton.dialects.base import BackendStops, EncodedRequest, Problem, spellings
from gateway.triton.dialects.text import TextReader, report_tensors
from gateway.triton.responses import MalformedResponse, Response


class Ensemble(tensorrt.TensorRt):
    """A model that wraps the token-id engine model in a tokenizer and a detokenizer."""

    name = "ensemble"
    title = "TensorRT-LLM's ensemble or BLS model"
    identified_by: ClassVar = {"text_input", "max_tokens"}
    supports: ClassVar = tensorrt.SUPPORTS | {"sampling": ["top_p"], "bad_words": ["bad_words"]}

    def _why_no_streaming(self) -> Problem | None:
        signature = self.signature
        if signature.platform != "ensemble" and signature.is_set("accumulate_tokens"):
            return super()._why_no_streaming()
        return Problem(
            "Triton's model is asked for each reply whole, because in a stream it "
            "decodes each token alone, which loses spaces and breaks characters",
            "To stream, set --model to the engine model behind it, or to BLS with "
            "accumulate_tokens.",
            is_by_design=True,
        )

    def _why_missing(self, ability: str) -> str | None:
        if (reason := super()._why_missing(ability)) or ability != "grammar":
            return reason
        if self.signature.engine is None:
            return "the engine model behind it, which does the guided decoding, was not found"
        return tensorrt.why_no_guides(self.signature.engine)

    def check(self, request: Request) -> None:
        super().check(request)
        # Only the engine can match a special-token stop, and it would stop before min_new_tokens.
        if isinstance(request, GenerateRequest) and request.rules.min_new_tokens:
            self._refuse_special_token_stops(request)

    def _encode(self, request: GenerateRequest, stops: BackendStops) -> EncodedRequest:
        signature, limit = self.signature, request.rules.max_new_tokens
        echoes = self._echoes(request)
        streams = self.streams and (request.streamed or bool(echoes))
        inputs, outputs = report_tensors(signature)
        scores = "return_log_probs" in signature.inputs and "output_log_probs" in signature.outputs
        if scores and not streams and "num_output_tokens" not in outputs:
            # Ask for log probabilities, because their number is the only count of the output
            # tokens.
            inputs["return_log_probs"] = True
            outputs.append("output_log_probs")
        inputs |= tensorrt.decoding_inputs(signature, request, "")
        inputs |= {
            "text_input": self._text_input(request),
            "max_tokens": limit,
            "bad_words": spellings(request.bad_words) or None,
        }
        inputs |= signature.declared(
            {
                "stream": streams,
                "exclude_input_in_output": True,
                "end_id": stops.end_id,
                "stop_words": self._stop_words(request, stops) or None,
            }
        )
        # Without the wrapped engine's config, the output may or may not echo the prompt.
        echoes = [*echoes, b""] if echoes and signature.engine is None else echoes
        reader = _Reader(limit, cumulative=streams, echoes=() if streams else echoes)
        message = signature.request(inputs, outputs)
        return EncodedRequest(message, None, reader, tokens_per_response=1 if streams else limit)

    def _echoes(self, request: GenerateRequest) -> list[bytes]:
        """The forms in which an unstreamed reply may start with the prompt. Empty if it does not.

        Releases before v0.14 leave the prompt out only if the engine's config says so. Otherwise
        they decode it with the output, with or without its special tokens.
        """
        exclude, engine = "exclude_input_in_output", self.signature.engine
        if exclude in self.signature.inputs or (engine and engine.is_set(exclude)):
            return []
        ordinary = [i for i in request.prompt_ids if i not in self.tokenizer.special_ids]
        return [self.tokenizer.decode(ids).encode() for ids in (request.prompt_ids, ordinary)]

    def _stop_words(self, request: GenerateRequest, stops: BackendStops) -> list[str]:
        # The Triton model takes only one end id, so the other EOS tokens are sent as stop strings.
        ends = [i for i in self.tokenizer.end_ids if (i,) in stops.words]
        # BLS shares one partial match among its stop words, and can mistake parts of two stops for
        # one, so it gets only the first. It still gets every special-token stop, which the gateway
        # cannot see.
        strings = stops.strings[: None if self.signature.platform == "ensemble" else 1]
        end_texts = (self.tokenizer.piece(i).decode(errors="replace") for i in ends)
        return list(dict.fromkeys([*strings, *self._special_token_stops(request), *end_texts]))


class _Reader(TextReader):
    """Infers the token count and a `length` finish, which ensemble and BLS models may not report.

    Unstreamed output has a log probability for each token. In a stream, each response that has text
    stands for at least one token.
    """

    def __init__(self, limit: int, *, cumulative: bool, echoes: Sequence[bytes]) -> None:
        """`echoes` are the forms in which the output may repeat the prompt, which is cut off."""
        super().__init__(cumulative=cumulative)
        self._left, self._echoes = limit, echoes

    def __call__(self, response: Response) -> TextChunk:
        chunk = super().__call__(response)
        if self._echoes and chunk.text:
            chunk.text, self._echoes = self._after_echo(chunk.text), ()
        if logprobs := response.numbers("output_log_probs", "FP32"):
            chunk.tokens = len(logprobs)
        if chunk.text:
            self._left -= 1
        if self._left <= 0:
            chunk.reason = "length"
        return chunk

    def _after_echo(self, text: bytes) -> bytes:
        """Cut the echoed prompt off the output, ignoring spaces, in which decoders differ."""
        for echo in self._echoes:
            visible = echo.replace(b" ", b"")
            found = re.match(rb"(?: *[^ ]){%d}" % len(visible), text)
            if found and found[0].replace(b" ", b"") == visible:
                return text[found.end() :].removeprefix(echo[len(echo.rstrip(b" ")) :])
        raise MalformedResponse(
            "its text cannot be told apart from the prompt before it, unless the engine model's "
            "config sets exclude_input_in_output to true"
        )
