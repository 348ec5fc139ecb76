"""The fields that completions and chat share."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from gateway.api.params import fields as types
from gateway.api.params import grammars
from gateway.api.params.generation import GenerationParams
from gateway.errors import InvalidRequest
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.request import Grammar, Request

NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "include_stop": "include_stop_str_in_output",
    "truncate": "truncate_prompt_tokens",
}
# Other unknown fields are ignored, but these would change the answer. Each has its idle values.
UNSUPPORTED: dict[str, list[Any]] = {
    "allowed_token_ids": [],
    "audio": [],
    "chat_template": [],
    "continue_final_message": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "grammar": [],
    "logit_bias": [{}],
    "min_p": [0],
    "modalities": [["text"]],
    "prompt_logprobs": [],
    "suffix": [""],
    "top_logprobs": [0],
    "use_beam_search": [False],
    "web_search_options": [],
}
LEAST_TOP_P = 1e-9


class StreamOptions(BaseModel, frozen=True):  # Or the default is deep-copied for each request.
    include_usage: bool | None = None


class Parameters(GenerationParams):
    model_config = ConfigDict(alias_generator=lambda name: NAMES.get(name, name))

    max_completion_tokens: types.Positive | None = Field(None, description="Wins over max_tokens.")
    n: Annotated[types.Positive, Field(le=types.MAX_GENERATIONS)] = 1
    stream_options: StreamOptions = StreamOptions()
    response_format: dict[str, Any] = Field({}, description="text, json_object or json_schema.")
    structured_outputs: dict[str, Any] = Field({}, description="json, regex, choice or grammar.")
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    guided_grammar: str | None = None

    @classmethod
    def read(cls, models: ModelRegistry, body: dict[str, Any]) -> tuple[Model, Self]:
        given = {name: value for name, value in body.items() if value is not None}
        for name, idle in UNSUPPORTED.items():
            if name in given and given[name] not in idle:
                raise InvalidRequest(f"{name} is not supported. Leave it out.")
        if given.get("best_of") not in (None, 1, given.get("n")):
            raise InvalidRequest("best_of is not supported. Leave it out.")
        model = models.named(given.get("model"))
        parameters = types.validated(cls, _in_our_ranges(model.sampling_defaults() | given), {})
        parameters.max_new_tokens = parameters.max_completion_tokens or parameters.max_new_tokens
        return model, parameters

    def grammar(self) -> Grammar | None:
        guided = {key: getattr(self, f"guided_{key}") for key in grammars.VLLM_KINDS}
        return grammars.only(
            grammars.read_structured_outputs(guided),
            grammars.read_structured_outputs(self.structured_outputs),
            _format(self.response_format),
        )

    def copies(self, requests: list[Request]) -> list[Request]:
        """`n` of each, and every one with its own seed."""
        repeated = [request for request in requests for _ in range(self.n)]
        return [_seeded_apart(request, position) for position, request in enumerate(repeated)]


def _in_our_ranges(given: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's clients send a `top_k` of -1 for none, a `top_p` of 0, and negative seeds."""
    if given.get("top_k") == -1:
        given["top_k"] = 0
    if given.get("top_p") == 0:
        given["top_p"] = LEAST_TOP_P
    if isinstance(seed := given.get("seed"), int) and seed < 0:
        given["seed"] = seed % 2**64
    return given


def _format(response_format: dict[str, Any]) -> Grammar | None:
    match response_format:
        case {"json_schema": {"schema": schema}} | {"schema": schema}:
            return grammars.read_grammar("json_schema", schema)
        case {"type": "json_object"}:
            return Grammar("json")
    if response_format and response_format.get("type") != "text":
        raise InvalidRequest(
            "response_format must have the type text or json_object, or else json_schema with "
            "the schema in json_schema.schema."
        )
    return None


def _seeded_apart(request: Request, position: int) -> Request:
    if request.sampling is None or position == 0:
        return request
    seed = (request.sampling.seed + position) % 2**64
    return replace(request, sampling=replace(request.sampling, seed=seed))
