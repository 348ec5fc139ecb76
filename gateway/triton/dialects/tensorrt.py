"""What TensorRT-LLM's engine and the models that wrap it have in common."""

import re
from typing import Any

from gateway.errors import InvalidRequest
from gateway.request import Request
from gateway.triton.tensors import Signature

SEED = ["seed", "random_seed"]
SUPPORTS = {
    "min_new_tokens": ["min_tokens", "min_length"],
    "repetition_penalty": ["repetition_penalty"],
    "presence_penalty": ["presence_penalty"],
    "frequency_penalty": ["frequency_penalty"],
    "grammar": ["guided_decoding_guide_type"],
}
# Regex flags and \p classes. llguidance accepts them but xgrammar does not, and on TensorRT-LLM
# that would fail every running request.
BEYOND_XGRAMMAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?[a-zA-Z-]+[:)]|\\[pP])")
# An input that a release introduced, with that release. The newest comes first.
RELEASES = {
    "seed": "1.x",
    "guided_decoding_guide_type": "v0.19",
    "exclude_input_in_output": "v0.14 to v0.18",
}


def release(signature: Signature) -> str:
    known = (release for name, release in RELEASES.items() if name in signature.inputs)
    return f"TensorRT-LLM {next(known, 'before v0.14')}"


def decoding_inputs(signature: Signature, request: Request, prefix: str) -> dict[str, Any]:
    """The tensors for sampling, penalties and guides. top_k and top_p are named with `prefix`."""
    inputs: dict[str, Any] = {
        signature.first_declared(*SUPPORTS["min_new_tokens"]): request.rules.min_new_tokens or None,
        "repetition_penalty": request.repetition_penalty,
        "presence_penalty": request.presence_penalty,
        "frequency_penalty": request.frequency_penalty,
    }
    if grammar := request.grammar:
        is_xgrammar = signature.parameters.get("guided_decoding_backend", "xgrammar") == "xgrammar"
        if is_xgrammar and grammar.kind == "regex" and BEYOND_XGRAMMAR.search(grammar.text):
            raise InvalidRequest(
                f"{grammar.field_name} cannot be enforced: TensorRT-LLM takes no flags such as "
                "(?i), and no \\p classes, in a regex. List the characters instead."
            )
        kind = "ebnf_grammar" if grammar.kind == "ebnf" else grammar.kind
        inputs |= {
            "guided_decoding_guide_type": kind,
            "guided_decoding_guide": grammar.text or None,
        }
    # Temperature 0 does not make the engine greedy, and a temperature alone does not make it
    # sample: top-k and top-p decide.
    if (sampling := request.sampling) is None:
        return inputs | signature.declared({f"{prefix}top_k": 1})
    return inputs | {
        f"{prefix}top_p": sampling.top_p,
        f"{prefix}top_k": sampling.top_k,
        "temperature": sampling.temperature,
        signature.first_declared(*SEED): sampling.seed,
    }


def spellings(bad_words: tuple[str, ...]) -> list[str]:
    """Each bad word with and without a leading space, because the engine bans exact token ids."""
    bare = [word.removeprefix(" ") for word in bad_words]
    return list(dict.fromkeys(text for word in bare for text in (word, f" {word}") if text))
