"""TensorRT-LLM's engine model: token ids in, token ids out."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from gateway.errors import InvalidRequest
from gateway.request import Grammar, Ids, Sampling
from gateway.triton.dialects.base import Chunk, Exchange, Job
from gateway.triton.tensors import MalformedResponse, Signature, read_output

OUTPUTS = ["output_ids", "sequence_length"]  # The C++ backend fails a request that omits either.
PADDING = -1
# Each ability needs one of these inputs; the newer name comes first.
ABILITIES = {
    "sampling": ["runtime_top_p"],
    "seed": ["seed", "random_seed"],
    "min_new_tokens": ["min_tokens", "min_length"],
    "repetition_penalty": ["repetition_penalty"],
    "presence_penalty": ["presence_penalty"],
    "frequency_penalty": ["frequency_penalty"],
    "bad_words": ["bad_words_list"],
    "logprobs": ["return_log_probs"],
    "stop": ["stop_words_list"],
}


class Engine:
    name = "engine"

    @staticmethod
    def recognises(signature: Signature) -> bool:
        return {"input_ids", "request_output_len"} <= signature.inputs.keys()

    def __init__(self, signature: Signature, parameters: dict[str, str]) -> None:
        self._signature = signature
        self.streams = signature.decoupled
        self.abilities = ["streaming"] * self.streams + [
            ability for ability, names in ABILITIES.items() if signature.inputs.keys() & names
        ]
        # The tensors are declared even where guides are off, which only this parameter shows.
        backend = parameters.get("guided_decoding_backend", "not said")
        self._guides_off = not backend or backend.startswith("${")
        if "guided_decoding_guide_type" in signature.inputs and not self._guides_off:
            self.abilities.append("grammar")
        # Without streaming the output starts with the prompt, unless an input or this says not.
        excluded = parameters.get("exclude_input_in_output", "").lower() in ("true", "1")
        self._echoes = not (excluded or "exclude_input_in_output" in signature.inputs)

    def exchange(self, job: Job) -> Exchange:
        request, signature = job.request, self._signature
        inputs = self._basics(request.prompt_ids, request.rules.max_new_tokens) | {
            "end_id": job.end_id,
            "stop_words_list": _word_list(job.stop_words),
            "bad_words_list": _word_list(job.bad_words),
            self._input_for("min_new_tokens"): request.rules.min_new_tokens or None,
            "repetition_penalty": request.repetition_penalty,
            "presence_penalty": request.presence_penalty,
            "frequency_penalty": request.frequency_penalty,
            "return_log_probs": request.logprobs or None,
            **self._sampling(request.sampling),
            **self._guide(request.grammar),
        }
        outputs = [*OUTPUTS, "output_log_probs"] if request.logprobs else OUTPUTS
        stop = self._basics((0,), 1) | {"stop": True}
        return Exchange(
            signature.request(job.id, inputs, outputs),
            signature.request(job.id, stop, OUTPUTS) if "stop" in signature.inputs else None,
            partial(self._read, len(request.prompt_ids), request.logprobs),
        )

    def _basics(self, prompt_ids: Ids, limit: int) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": prompt_ids, "request_output_len": limit}
        inputs |= self._if_declared(input_lengths=len(prompt_ids))
        if self.streams:
            return inputs | {"streaming": True}
        return inputs | self._if_declared(streaming=False, exclude_input_in_output=True)

    def _sampling(self, sampling: Sampling | None) -> dict[str, Any]:
        # Temperature 0 does not make the engine greedy, and a temperature alone does not make it
        # sample: top-k and top-p decide.
        if sampling is None:
            return self._if_declared(runtime_top_k=1)
        return {
            "runtime_top_p": sampling.top_p,
            "runtime_top_k": sampling.top_k,
            "temperature": sampling.temperature,
            self._input_for("seed"): sampling.seed,
        }

    def _guide(self, grammar: Grammar | None) -> dict[str, Any]:
        if grammar is None:
            return {}
        if self._guides_off:
            raise InvalidRequest(
                "This model cannot take a grammar: its config has no guided_decoding_backend."
            )
        kind = "ebnf_grammar" if grammar.kind == "ebnf" else grammar.kind
        return {"guided_decoding_guide_type": kind, "guided_decoding_guide": grammar.text or None}

    def _input_for(self, ability: str) -> str:
        return self._signature.first_declared(*ABILITIES[ability])

    def _if_declared(self, **inputs: Any) -> dict[str, Any]:
        return {name: value for name, value in inputs.items() if name in self._signature.inputs}

    def _read(self, prompt_length: int, scored: bool, response: Any, final: bool) -> Chunk:
        output = read_output(response, "output_ids", "INT32")
        if output is None:
            if response.outputs:
                raise MalformedResponse("output_ids is missing")
            return Chunk((), final=final)
        # A stream goes by the shape, because v0.9's sequence_length is not this response's.
        ids = list(output)
        if not self.streams:
            [length, *_] = read_output(response, "sequence_length", "INT32") or [len(ids)]
            ids = ids[prompt_length if self._echoes else 0 : length]
        while ids and ids[-1] == PADDING:
            ids.pop()
        if ids and min(ids) < 0:
            raise MalformedResponse(f"output_ids holds {min(ids)}")
        logprobs = _last_logprobs(response, len(ids)) if scored and ids else None
        return Chunk(ids, logprobs, final, whole=not self.streams)


def _last_logprobs(response: Any, count: int) -> Sequence[float]:
    """Every response repeats the values of all the ids so far."""
    so_far = read_output(response, "output_log_probs", "FP32") or ()
    if len(so_far) < count:
        raise MalformedResponse(f"output_log_probs has {len(so_far)} values for {count} ids")
    return list(so_far[-count:])


def _word_list(words: Sequence[Ids]) -> list[list[int]] | None:
    """Row 0 is the words joined; row 1 is where each ends, padded to the same length."""
    joined = [token_id for word in words for token_id in word]
    ends = list(accumulate(map(len, words)))
    return [joined, ends + [PADDING] * (len(joined) - len(ends))] if words else None
