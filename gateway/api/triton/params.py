"""The request bodies that callers send to Triton's `ensemble` model and to its vLLM backend."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import orjson
from pydantic import Field

from gateway.api.common.body import check_json_limits
from gateway.api.common.params import grammars
from gateway.api.common.params.generation import GenerationParams
from gateway.api.common.params.normalize import Normalizer
from gateway.errors import InvalidRequest
from gateway.model.model import Model
from gateway.request import GenerateRequest, Grammar

LIST_FIELDS = {"stop", "bad_words", "stop_token_ids", "stop_token_sequences"}


class TritonParams(GenerationParams):
    """A body of Triton's generate extension."""

    text_input: str = Field(description="The prompt, as a string or a list of one string.")
    id: str | None = Field(None, description="An id that is copied into each response.")
    end_id: int | None = Field(
        None, description="A further token id that ends the output. -1 means ignore_eos."
    )
    exclude_input_in_output: bool = Field(
        True, description="If false, the output starts with the prompt."
    )
    return_num_input_tokens: bool = Field(False, description="Report the prompt's token count.")
    return_num_output_tokens: bool = Field(False, description="Report the output's token count.")
    guided_decoding_guide_type: str | None = Field(
        None, description="The kind of structured output: json, json_schema, regex or ebnf_grammar."
    )
    guided_decoding_guide: str | None = Field(
        None, description="The schema, regex or grammar. It needs guided_decoding_guide_type."
    )
    structured_outputs: dict[str, Any] = Field(
        default_factory=dict,
        description="vLLM's form of structured output: json, regex, choice or grammar.",
    )

    def to_request(self, model: Model) -> GenerateRequest:
        self.ignore_eos |= self.end_id == -1
        request = self.request_for(model, self.text_input, grammar=self._grammar())
        if self.end_id is None or self.end_id in (-1, *model.tokenizer.end_ids):
            return request
        model.check_ids([self.end_id], "end_id")
        return replace(request, rules=replace(request.rules, end_id=self.end_id))

    def _grammar(self) -> Grammar | None:
        kind, guide, guided = self.guided_decoding_guide_type, self.guided_decoding_guide, None
        if kind:
            if kind.removesuffix("_grammar") not in grammars.TYPES:
                raise InvalidRequest(
                    "guided_decoding_guide_type must be json, json_schema, regex or ebnf_grammar."
                )
            # To TensorRT-LLM the type `json` means any JSON, so guided_decoding_guide is ignored.
            guide = None if kind == "json" else guide
            kind = kind.removesuffix("_grammar")
            guided = grammars.read_grammar(kind, guide, "guided_decoding_guide")
        elif guide:
            raise InvalidRequest(
                "guided_decoding_guide needs a guided_decoding_guide_type: json_schema, regex or "
                "ebnf_grammar."
            )
        name = self.name_of("structured_outputs")
        structured = grammars.read_structured_outputs(self.structured_outputs, name)
        return grammars.at_most_one(guided, structured)


TEXT_FIELDS = {
    name for name, info in TritonParams.model_fields.items() if info.annotation in (str, str | None)
}
NORMALIZER = Normalizer(
    params_type=TritonParams,
    aliases={
        "adapter_id": "lora_name",
        "max_tokens": "max_new_tokens",
        "min_length": "min_new_tokens",
        "min_tokens": "min_new_tokens",
        "random_seed": "seed",
        "stop_words": "stop",
        "streaming": "stream",
        "guided_decoding": "structured_outputs",
        "include_stop_str_in_output": "include_stop",
        # Input names of TensorRT-LLM's LLM API backend. Any other field may also be sent with
        # the `sampling_param_` prefix.
        "sampling_param_max_tokens": "max_new_tokens",
        "sampling_param_stop": "stop",
        "sampling_param_seed": "seed",
        "sampling_param_temperature": "temperature",
        "sampling_param_top_k": "top_k",
        "sampling_param_top_p": "top_p",
        "sampling_param_presence_penalty": "presence_penalty",
        "sampling_param_frequency_penalty": "frequency_penalty",
        "sampling_param_exclude_input_from_output": "exclude_input_in_output",
    },
    unsupported={
        "beam_width": [1],
        "best_of": [1],
        "n": [1],
        "use_beam_search": [False],
        "num_return_sequences": [1],
        "return_log_probs": [False],
        "return_logprobs": [False],
        "return_cumulative_logprob": [False],
        "return_context_logits": [False],
        "return_generation_logits": [False],
        "return_perf_metrics": [False],
        "return_stop_reason": [False],
        "sampling_param_best_of": [1],
        "sampling_param_return_perf_metrics": [False],
    },
    sentinels={"top_p": (0, None), "top_k": (-1, None)},
    # Ignored fields: beam-search options do nothing with one beam, and finish_reason is always
    # sent.
    ignored=["early_stopping", "pad_id", "length_penalty", "len_penalty", "return_finish_reason"],
    containers=["parameters", "sampling_parameters"],
)


def read_params(body: dict[str, Any]) -> TritonParams:
    pairs = ((name, _unwrapped(name, value)) for name, value in _flattened(body))
    return NORMALIZER.validate(NORMALIZER.normalize(pairs))


def body_schema() -> dict[str, Any]:
    nested = {"description": "Any of the top-level fields, as an object or as JSON in a string."}
    containers = dict.fromkeys(NORMALIZER.containers, nested)
    return {"type": "object", "properties": NORMALIZER.json_schema_properties() | containers}


def _flattened(body: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in body.items():
        if name in NORMALIZER.aliases or name in NORMALIZER.unsupported:
            yield name, value
        elif name not in NORMALIZER.containers:
            yield name.removeprefix("sampling_param_"), value
        elif isinstance(nested := _unwrapped(name, value), dict):
            yield from nested.items() if name == "sampling_parameters" else _flattened(nested)
        elif nested is not None:
            raise InvalidRequest(f"{name} must be a JSON object.")


def _unwrapped(name: str, value: Any) -> Any:
    """A request field's value, without the wrapping that callers may put around it.

    Triton's callers may wrap a value in lists, as a tensor with one element. vLLM's callers may
    write a value as JSON inside a string.
    """
    field = NORMALIZER.aliases.get(name, name)
    if field in LIST_FIELDS:
        is_row = isinstance(value, list) and len(value) == 1 and isinstance(value[0], list)
        return value[0] if is_row and field != "stop_token_sequences" else value
    while isinstance(value, list) and len(value) == 1:
        [value] = value
    if isinstance(value, str) and field not in TEXT_FIELDS:
        check_json_limits(value.encode())
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value
