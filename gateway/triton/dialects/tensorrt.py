"""What TensorRT-LLM's engine and the models that wrap it have in common."""

import secrets
from typing import Any

from gateway.request import GenerateRequest, GrammarEngine, Sampling
from gateway.triton.dialects.base import Dialect
from gateway.triton.tensors import Signature, is_filled_in

SUPPORTS = {
    "min_new_tokens": ["min_tokens", "min_length"],
    "repetition_penalty": ["repetition_penalty"],
    "presence_penalty": ["presence_penalty"],
    "frequency_penalty": ["frequency_penalty"],
    "grammar": ["guided_decoding_guide_type"],
    "lora": ["lora_weights"],
}
# Input tensors by which to tell the TensorRT-LLM release, each with its release, newest first.
RELEASES = {
    "seed": "1.x",
    "guided_decoding_guide_type": "v0.19",
    "exclude_input_in_output": "v0.14 to v0.18",
}


class TensorRt(Dialect):
    """The base class of the dialects of the engine model, and of the models that wrap it."""

    takes_adapter_weights = True

    @property
    def release(self) -> str:
        known = (release for name, release in RELEASES.items() if name in self.signature.inputs)
        return f"TensorRT-LLM {next(known, 'before v0.14')}"

    @property
    def grammar_engine(self) -> GrammarEngine:
        engine = self.signature.engine or self.signature
        if engine.parameters.get("guided_decoding_backend") == "llguidance":
            return GrammarEngine.LLGUIDANCE
        return GrammarEngine.XGRAMMAR if "seed" in engine.inputs else GrammarEngine.OLD_XGRAMMAR


def why_no_guides(engine: Signature) -> str | None:
    """The reason that an engine model has no guided decoding, or None if it has."""
    if "guided_decoding_guide_type" not in engine.inputs:
        return "the engine model's Triton config has no input guided_decoding_guide_type"
    # The guided decoding inputs exist even when it is off, which only a config parameter shows.
    if not is_filled_in(engine.parameters.get("guided_decoding_backend", "xgrammar")):
        return "the engine model's Triton config does not set guided_decoding_backend"
    return None


def normalizes_logprobs(engine: Signature) -> bool:
    """Whether an engine model normalizes log probabilities over only its top-k tokens."""
    if is_filled_in(engine.parameters.get("normalize_log_probs", "")):
        return engine.is_set("normalize_log_probs")
    return "seed" not in engine.inputs  # normalize_log_probs defaults to true up to v0.19.


def seed_for(sampling: Sampling) -> int:
    """The request's seed, or a random one, since unseeded requests can all sample identically."""
    return secrets.randbits(63) if sampling.seed is None else sampling.seed


def decoding_inputs(signature: Signature, request: GenerateRequest, prefix: str) -> dict[str, Any]:
    """The sampling, penalty, grammar and LoRA tensors. `prefix` goes before top_k and top_p."""
    inputs: dict[str, Any] = {
        signature.first_declared(*SUPPORTS["min_new_tokens"]): request.rules.min_new_tokens or None,
        "repetition_penalty": request.repetition_penalty,
        "presence_penalty": request.presence_penalty,
        "frequency_penalty": request.frequency_penalty,
        "lora_task_id": request.adapter.task_id if request.adapter else None,
    }
    if grammar := request.grammar:
        kind = "ebnf_grammar" if grammar.kind == "ebnf" else grammar.kind
        inputs["guided_decoding_guide_type"] = kind
        inputs["guided_decoding_guide"] = grammar.text or None
    # Temperature 0 does not make the engine greedy, and a temperature alone does not make it
    # sample: top-k and top-p decide.
    if (sampling := request.sampling) is None:
        return inputs | signature.declared({f"{prefix}top_k": 1})
    return inputs | {
        f"{prefix}top_p": sampling.top_p,
        f"{prefix}top_k": sampling.top_k,
        "temperature": sampling.temperature,
        signature.first_declared("seed", "random_seed"): seed_for(sampling),
    }
