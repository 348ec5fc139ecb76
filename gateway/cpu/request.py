"""Reading and validating a request's input tensors in the CPU engine, as TensorRT-LLM does."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import inf, isfinite
from typing import Any, Self

from numpy.typing import NDArray

from gateway.request import Grammar, GrammarKind

# A request's input tensors by name. Each is a flat list, except that `ARRAYS` stay numpy arrays.
Inputs = dict[str, Any]
ARRAYS = {"embedding_bias", "lora_weights", "lora_config"}

GUIDE_TYPES: dict[bytes | None, GrammarKind] = {
    b"json": "json",
    b"json_schema": "json_schema",
    b"regex": "regex",
    b"ebnf_grammar": "ebnf",
}


class InvalidInputs(Exception):
    """A request's tensors are invalid. The message is sent as its only response."""


@dataclass(frozen=True)
class EngineConfig:
    """The CPU engine's settings, most of which TensorRT-LLM fixes when it is built or loaded."""

    vocab_size: int
    max_sequence_length: int
    max_input_length: int
    decoupled: bool
    exclude_input_in_output: bool
    tokens_per_response: int
    fast_forward: bool
    prefix_cache_bytes: int
    tokens_per_block: int
    cached_adapters: int = 8


@dataclass(frozen=True)
class EngineRequest:
    """One generation request to the CPU engine, with TensorRT-LLM's defaults filled in."""

    prompt: list[int]
    limit: int
    minimum: int
    end_id: int | None
    stop_words: list[list[int]]
    bad_words: list[list[int]]
    temperature: float
    top_k: int  # A top_k of 1 means greedy decoding, and 0 means no limit.
    top_p: float
    seed: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    bias: NDArray[Any] | None
    log_probs: bool
    context_logits: bool
    generation_logits: bool
    # Tokens per streamed response, or None to send the whole output in one response.
    tokens_per_response: int | None
    echo: bool
    grammar: Grammar | None

    @classmethod
    def read(cls, inputs: Inputs, config: EngineConfig) -> Self:
        def one(name: str, default: Any = None) -> Any:
            return inputs[name][0] if name in inputs else default

        prompt, streaming = inputs["input_ids"][: one("input_lengths")], one("streaming")
        stop_words, bad_words = _words(inputs, "stop_words_list"), _words(inputs, "bad_words_list")
        _check(inputs, prompt, bad_words, config)
        temperature, top_k = one("temperature", 1.0), one("runtime_top_k")
        top_p = max(one("runtime_top_p", 0.0), 0.0)
        # As in TensorRT-LLM, temperature 0 is greedy unless top-p is set without top-k. In that
        # case, sampling is from the whole distribution.
        if temperature == 0:
            temperature, top_k, top_p = 1.0, None if top_k is None else 1, top_p and 1.0
        return cls(
            prompt=prompt,
            limit=min(one("request_output_len"), config.max_sequence_length - len(prompt)),
            minimum=one("min_tokens", 0),
            end_id=one("end_id") if 0 <= one("end_id", -1) < config.vocab_size else None,
            stop_words=stop_words,
            bad_words=bad_words,
            temperature=temperature,
            top_k=min(top_k or (0 if top_p else 1), 1024),
            top_p=top_p or 1.0,
            seed=one("seed", 0),
            repetition_penalty=one("repetition_penalty", 1.0),
            presence_penalty=one("presence_penalty", 0.0),
            frequency_penalty=one("frequency_penalty", 0.0),
            grammar=_grammar(one("guided_decoding_guide_type"), one("guided_decoding_guide")),
            bias=inputs.get("embedding_bias"),
            context_logits=one("return_context_logits", False),
            generation_logits=one("return_generation_logits", False),
            log_probs=one("return_log_probs", False),
            tokens_per_response=config.tokens_per_response if streaming else None,
            echo=not (streaming or one("exclude_input_in_output", config.exclude_input_in_output)),
        )


RANGES: dict[str, Callable[[Any], bool]] = {
    "input_lengths": lambda length: length >= 0,
    "request_output_len": lambda length: length >= 1,
    "beam_width": lambda width: width == 1,
    "min_tokens": lambda minimum: minimum >= 0,
    "temperature": lambda temperature: 0 <= temperature < inf,
    "runtime_top_k": lambda k: k >= 0,
    "runtime_top_p": lambda p: p <= 1,
    "repetition_penalty": lambda penalty: 0 < penalty < inf,
    "presence_penalty": isfinite,
    "frequency_penalty": isfinite,
}


def _check(
    inputs: Inputs, prompt: list[int], bad_words: list[list[int]], config: EngineConfig
) -> None:
    """Validate a request's tensors. Errors copy TensorRT-LLM's wording, which clients match on."""
    for name, holds in RANGES.items():
        if name in inputs and not holds(inputs[name][0]):
            raise InvalidInputs(f"Assertion failed: {name} is out of range: {inputs[name][0]}")
    if not prompt:
        raise InvalidInputs("Assertion failed: the prompt is empty")
    if len(prompt) > config.max_input_length:
        raise InvalidInputs(
            f"Prompt length ({len(prompt)}) exceeds maximum input length "
            f"({config.max_input_length})."
        )
    if not all(0 <= i < config.vocab_size for ids in (prompt, *bad_words) for i in ids):
        raise InvalidInputs("Assertion failed: an id is outside the vocabulary")
    if "embedding_bias" in inputs and len(inputs["embedding_bias"]) != config.vocab_size:
        raise InvalidInputs("Assertion failed: embedding_bias must have the vocabulary's size")
    if inputs.get("streaming") == [True] and not config.decoupled:
        raise InvalidInputs("Streaming is only supported by a decoupled model.")


def _grammar(guide_type: bytes | None, guide: bytes | None) -> Grammar | None:
    if guide_type is None:
        return None
    if guide_type not in GUIDE_TYPES:
        raise InvalidInputs(
            f"Assertion failed: unknown guided_decoding_guide_type {guide_type[:40]!r}"
        )
    if guide_type != b"json" and not guide:
        raise InvalidInputs("Assertion failed: this guide type needs guided_decoding_guide")
    return Grammar(GUIDE_TYPES[guide_type], (guide or b"").decode(errors="replace"))


def _words(inputs: Inputs, name: str) -> list[list[int]]:
    """Decode a stop or bad words tensor: row 0 has the ids, and row 1 each word's end, or -1."""
    tensor = inputs.get(name, [])
    ids, offsets = tensor[: len(tensor) // 2], tensor[len(tensor) // 2 :]
    ends = offsets[: len(offsets) - offsets.count(-1)]
    spans = list(pairwise([0, *ends]))
    if not all(start < end <= len(ids) for start, end in spans):
        raise InvalidInputs(f"Assertion failed: the offsets of {name} must rise, within its length")
    return [ids[start:end] for start, end in spans]
