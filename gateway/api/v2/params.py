"""The bodies that people send to `ensemble` and to the vLLM backend."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import orjson
from pydantic import Field

from gateway.api.http.body import check_shape
from gateway.api.params import fields as types
from gateway.api.params.generation import GenerationParams
from gateway.api.params.grammars import read_grammar, read_structured_outputs
from gateway.errors import InvalidRequest
from gateway.model.model import Model
from gateway.request import Grammar, Request

DEFAULT_LIMIT = 1024
ALIASES = {
    "max_tokens": "max_new_tokens",
    "min_length": "min_new_tokens",
    "min_tokens": "min_new_tokens",
    "random_seed": "seed",
    "stop_words": "stop",
    "streaming": "stream",
    "guided_decoding": "structured_outputs",
    "include_stop_str_in_output": "include_stop",
}
LISTS = {"stop", "bad_words", "stop_token_ids", "stop_token_sequences"}
TEXTS = {"text_input", "id", "model", "guided_decoding_guide_type", "guided_decoding_guide"}
# What we cannot honour, with the value at which it asks for nothing.
NEUTRAL: dict[str, Any] = {
    "beam_width": 1,
    "best_of": 1,
    "n": 1,
    "use_beam_search": False,
    "num_return_sequences": 1,
    "min_p": 0,
    "return_log_probs": False,
    "return_logprobs": False,
    "return_cumulative_logprob": False,
    "return_context_logits": False,
    "return_generation_logits": False,
    "return_perf_metrics": False,
}
# These change nothing for one beam, or ask for what every reply has.
IGNORED = {"early_stopping", "pad_id", "length_penalty", "len_penalty", "return_finish_reason"}


class Parameters(GenerationParams):
    text_input: str = Field(description="The prompt; also as a list of one.")
    id: str | None = Field(None, description="Returned in each response.")
    end_id: int | None = Field(None, description="An id that ends the text; -1 for none.")
    exclude_input_in_output: bool = Field(True, description="If false, the prompt comes first.")
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False
    guided_decoding_guide_type: str | None = None
    guided_decoding_guide: str | None = None
    structured_outputs: dict[str, Any] = Field({}, description="json, regex, choice or grammar.")

    def to_request(self, model: Model) -> Request:
        self.ignore_eos |= self.end_id == -1
        sampled = bool(self.temperature or self.top_k or self.top_p)
        request = self.request(
            model,
            self.text_input,
            default_limit=DEFAULT_LIMIT,
            sampled=sampled,
            grammar=self._grammar(),
        )
        if self.end_id in (None, -1, *model.tokenizer.end_ids):
            return request
        model.check_ids([self.end_id or 0], "end_id")
        return replace(request, rules=replace(request.rules, end_id=self.end_id))

    def _grammar(self) -> Grammar | None:
        if kind := self.guided_decoding_guide_type:
            guide = None if kind == "json" else self.guided_decoding_guide
            return read_grammar(kind.removesuffix("_grammar"), guide)
        return read_structured_outputs(self.structured_outputs)


NAMES = [
    *Parameters.model_fields,
    *ALIASES,
    *NEUTRAL,
    *IGNORED,
    "parameters",
    "sampling_parameters",
]


def read_parameters(body: dict[str, Any]) -> Parameters:
    fields, given_as = {}, {}
    for name, raw in _flattened(body):
        field = ALIASES.get(name, name)
        value = _plain(field, raw)
        if value is None or name in IGNORED or (field, value) in [("top_p", 0), ("top_k", -1)]:
            continue
        if name in NEUTRAL:
            if value != NEUTRAL[name]:
                raise InvalidRequest(f"{name} is not supported. Leave it out.")
        elif field in Parameters.model_fields:
            fields[field], given_as[field] = value, name
        else:
            raise types.unknown_name(name, NAMES)
    return types.validated(Parameters, fields, given_as)


def _flattened(body: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in body.items():
        if name not in ("parameters", "sampling_parameters"):
            yield name, value
        elif isinstance(nested := _plain(name, value), dict):
            yield from nested.items() if name == "sampling_parameters" else _flattened(nested)
        elif nested is not None:
            raise InvalidRequest(f"{name} must be a JSON object.")


def _plain(field: str, value: Any) -> Any:
    """Triton takes a tensor of one as a list, and vLLM's callers write values inside strings."""
    if field in LISTS:
        is_row = isinstance(value, list) and len(value) == 1 and isinstance(value[0], list)
        return value[0] if is_row and field != "stop_token_sequences" else value
    while isinstance(value, list) and len(value) == 1:
        [value] = value
    if isinstance(value, str) and field not in TEXTS:
        check_shape(value.encode())
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value


def body_schema() -> dict[str, Any]:
    fields = Parameters.model_json_schema()["properties"]
    fields |= {a: fields[f] | {"title": a, "description": f"As {f}."} for a, f in ALIASES.items()}
    nested = {"description": "Any of the same fields, as an object or as JSON in a string."}
    return {
        "type": "object",
        "properties": fields | {"parameters": nested, "sampling_parameters": nested},
    }
