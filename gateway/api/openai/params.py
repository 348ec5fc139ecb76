"""The request fields that `/v1/completions` and `/v1/chat/completions` share."""

from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from gateway.api.params import fields, grammars
from gateway.api.params.generation import GenerationParams
from gateway.api.params.normalize import Normalizer
from gateway.errors import InvalidRequest
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.request import Grammar, Request

# The generation parameters that have another name on /v1, where vLLM's names are used.
RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "include_stop": "include_stop_str_in_output",
    "truncate": "truncate_prompt_tokens",
}
# Unknown fields are ignored on /v1, but a field listed here would change the answer. It is refused
# unless it has one of its listed values, which ask for nothing.
UNSUPPORTED: dict[str, list[Any]] = {
    "allowed_token_ids": [],
    "audio": [],
    "chat_template": [],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "grammar": [],
    "logit_bias": [{}],
    "min_p": [0],
    "modalities": [["text"]],
    "prompt_logprobs": [],
    "suffix": [""],
    "use_beam_search": [False],
    "web_search_options": [],
}
# To vLLM's clients, -1 means "no limit" and "no seed". A top_p of 0 leaves the likeliest token.
SENTINELS = {"top_k": (-1, 0), "seed": (-1, None), "top_p": (0, 1e-9)}
WHAT_FITS = -1  # The value of truncate_prompt_tokens that keeps as much of the prompt as fits.


# Frozen, because pydantic deep-copies a mutable default for every request.
class StreamOptions(BaseModel, frozen=True):
    """Options that apply when `stream` is true."""

    include_usage: bool | None = Field(None, description="End with a chunk that has token counts.")
    continuous_usage_stats: bool | None = Field(
        None, description="With include_usage, give each chunk its choice's token counts so far."
    )


class OpenAiParams(GenerationParams):
    """The base class of the two OpenAI request bodies."""

    model_config = ConfigDict(alias_generator=lambda name: RENAMED.get(name, name))

    truncate: fields.PositiveOrMinusOne | None = Field(
        None, description="Keep only the prompt's last N tokens. -1 keeps as many as fit."
    )
    seed: fields.SignedSeed | None = Field(
        None, description="The sampling seed. If it is absent or -1, a random one is used."
    )
    max_completion_tokens: fields.Positive | None = Field(
        None, description="The maximum number of tokens to generate. It overrides max_tokens."
    )
    n: Annotated[fields.Positive, Field(le=fields.MAX_GENERATIONS)] = Field(
        1, description="The number of choices to generate for each prompt."
    )
    stream_options: StreamOptions = StreamOptions()
    response_format: dict[str, Any] = Field(
        {}, description="Structured output, with the type text, json_object or json_schema."
    )
    structured_outputs: dict[str, Any] = Field(
        {}, description="vLLM's form of structured output: json, regex, choice or grammar."
    )
    guided_json: dict[str, Any] | str | None = Field(
        None, description="A JSON schema that the output must fit."
    )
    guided_regex: str | None = Field(None, description="A regex that the whole output must match.")
    guided_choice: Annotated[list[str], Field(fail_fast=True)] | None = Field(
        None, description="Strings of which the output must be one."
    )
    guided_grammar: str | None = Field(None, description="A GBNF grammar that the output must fit.")

    @classmethod
    def read(cls, models: ModelRegistry, body: dict[str, Any]) -> tuple[Model, Self]:
        """The model that a body names, and its parameters with that model's sampling defaults."""
        if body.get("best_of") not in (None, 1, body.get("n")):
            raise InvalidRequest("best_of is not supported. Leave it out.")
        model, normalizer = models.named(body.get("model")), _normalizer(cls)
        pairs = chain(model.sampling_defaults().items(), body.items())
        params: Self = normalizer.validate(normalizer.normalize(pairs))
        params.max_new_tokens = params.max_completion_tokens or params.max_new_tokens
        if params.truncate == WHAT_FITS:
            params.truncate = model.limits.room_for_prompt(params._reserved_output_tokens())
        return model, params

    def wants_sampling(self) -> bool:
        return True

    def grammar(self) -> Grammar | None:
        guided = [
            grammars.read_grammar(kind, value, f"guided_{key}")
            for key, kind in grammars.VLLM_TYPES.items()
            if (value := getattr(self, f"guided_{key}")) is not None
        ]
        return grammars.at_most_one(
            *guided,
            grammars.read_structured_outputs(self.structured_outputs, "structured_outputs"),
            _read_response_format(self.response_format),
        )

    def for_each_choice(self, requests: list[Request]) -> list[Request]:
        """`n` copies of each prompt's request. Every copy has a different seed."""
        repeated = [request for request in requests for _ in range(self.n)]
        return [_with_seed_offset(request, offset) for offset, request in enumerate(repeated)]

    def _reserved_output_tokens(self) -> int:
        """How much of the context to keep for the output when truncating a prompt to what fits."""
        return self.max_new_tokens or self.default_max_tokens


@cache
def _normalizer(params_type: type[OpenAiParams]) -> Normalizer[Any]:
    return Normalizer(
        params_type=params_type, unsupported=UNSUPPORTED, sentinels=SENTINELS, ignores_unknown=True
    )


def _read_response_format(response_format: dict[str, Any]) -> Grammar | None:
    match response_format:
        case {"json_schema": {"schema": schema}} | {"schema": schema}:
            return grammars.read_grammar("json_schema", schema, "response_format")
        # TGI's clients put the schema under `value`.
        case {"type": "json_object" | "json" | "json_schema", "value": schema} if schema:
            return grammars.read_grammar("json_schema", schema, "response_format")
        case {"type": "json_object"}:
            return Grammar("json", field_name="response_format")
    if response_format and response_format.get("type") != "text":
        raise InvalidRequest(
            "response_format must have the type text or json_object, or else json_schema with "
            "the schema in json_schema.schema."
        )
    return None


def _with_seed_offset(request: Request, offset: int) -> Request:
    if request.sampling is None or offset == 0:
        return request
    seed = (request.sampling.seed + offset) % 2**64
    return replace(request, sampling=replace(request.sampling, seed=seed))
