"""Triton's vLLM backend: text in, new text out, and vLLM's own options as JSON."""

import json
from typing import Any, ClassVar

from gateway.request import Grammar
from gateway.triton.dialects.base import ABILITIES, BackendRequest, Dialect, EncodedRequest
from gateway.triton.dialects.text import TextReader, report_tensors

UNSUPPORTED = {"token_id_prompts", "stop_token_ids", "logprobs"}


class Vllm(Dialect):
    """A model of Triton's vLLM backend."""

    name = "vllm"
    title = "Triton's vLLM backend"
    identified_by: ClassVar = {"sampling_parameters"}
    supports: ClassVar = {ability: [] for ability in ABILITIES if ability not in UNSUPPORTED}

    @property
    def release(self) -> str:
        if self._has_structured_outputs():
            return "Triton 25.11 or later"
        reports_finish = "return_finish_reason" in self.signature.inputs
        return "Triton 24.12 to 25.10" if reports_finish else "Triton before 24.12"

    def _encode(self, backend_request: BackendRequest) -> EncodedRequest:
        request, rules, sampling = (
            backend_request.request,
            backend_request.request.rules,
            backend_request.request.sampling,
        )
        # vLLM fails a request with a key that it does not know, so only the needed keys are sent.
        parameters: dict[str, Any] = {
            "max_tokens": rules.max_new_tokens,
            "min_tokens": rules.min_new_tokens or None,
            "ignore_eos": rules.ignore_eos or None,
            "skip_special_tokens": False
            if ABILITIES["special_tokens"].is_needed_by(request)
            else None,
            "stop": backend_request.stop_strings or None,
            "include_stop_str_in_output": True if backend_request.stop_strings else None,
            "temperature": sampling.temperature if sampling else 0,
            "top_k": sampling and sampling.top_k,
            "top_p": sampling and sampling.top_p,
            "seed": sampling and sampling.seed,
            "repetition_penalty": request.repetition_penalty,
            "presence_penalty": request.presence_penalty,
            "frequency_penalty": request.frequency_penalty,
            "bad_words": request.bad_words or None,
        }
        if request.grammar:
            key = "structured_outputs" if self._has_structured_outputs() else "guided_decoding"
            parameters[key] = json.dumps(_guide(request.grammar))
        inputs, outputs = report_tensors(self.signature)
        inputs |= {
            "text_input": request.prompt_text,
            "sampling_parameters": json.dumps(
                {k: v for k, v in parameters.items() if v is not None}
            ),
            "stream": self.streams,
        }
        inputs |= self.signature.declared({"exclude_input_in_output": True})
        return EncodedRequest(
            self.signature.request(backend_request.id, inputs, outputs), None, TextReader()
        )

    def _has_structured_outputs(self) -> bool:
        # vLLM renamed guided_decoding to structured_outputs. No tensor shows the rename, but the
        # embedding_request input was added in the same month, so it serves as the sign.
        return "embedding_request" in self.signature.inputs


def _guide(grammar: Grammar) -> dict[str, Any]:
    if grammar.kind == "json":
        return {"json_object": True}
    return {
        {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}[grammar.kind]: grammar.text
    }
