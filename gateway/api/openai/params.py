"""The request fields that `/v1/completions` and `/v1/chat/completions` share."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from gateway.api.common.params import fields, grammars
from gateway.api.common.params.v1 import V1Params
from gateway.errors import InvalidRequest
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.request import GenerateRequest, Grammar


# StreamOptions is frozen, because pydantic would deep-copy a mutable default for every request.
class StreamOptions(BaseModel, frozen=True):
    """Options that apply when `stream` is true."""

    include_usage: bool | None = Field(None, description="End with a chunk that has token counts.")
    continuous_usage_stats: bool | None = Field(
        None, description="With include_usage, give each chunk its choice's token counts so far."
    )


class OpenAiParams(V1Params):
    """The base class of the request bodies of `/v1/completions` and `/v1/chat/completions`."""

    max_completion_tokens: fields.Positive | None = Field(
        None, description="The maximum number of tokens to generate. It overrides max_tokens."
    )
    n: Annotated[fields.Positive, Field(le=fields.MAX_GENERATIONS)] = Field(
        1, description="The number of choices to generate for each prompt."
    )
    prompt_logprobs: fields.Alternatives | None = Field(
        None,
        description="Score each token of the prompt, and this many of the likeliest beside it.",
    )
    return_token_ids: bool = Field(
        False, description="List the ids of the prompt's tokens and of the generated ones."
    )
    return_tokens_as_token_ids: bool = Field(
        False, description="In logprobs, write each token as token_id:ID in place of its text."
    )
    stream_options: StreamOptions = StreamOptions()
    response_format: dict[str, Any] = Field(
        default_factory=dict,
        description="Structured output, with the type text, json_object or json_schema.",
    )
    structured_outputs: dict[str, Any] = Field(
        default_factory=dict,
        description="vLLM's form of structured output: json, regex, choice or grammar.",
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
        if body.get("best_of") not in (None, 1, body.get("n")):
            raise InvalidRequest("best_of is not supported. Leave it out.")
        model, params = super().read(models, body)
        if params.prompt_logprobs is not None and params.stream:
            raise InvalidRequest("prompt_logprobs cannot be streamed. Leave one of them out.")
        return model, params

    @model_validator(mode="after")
    def _prefer_max_completion_tokens(self) -> Self:
        self.max_new_tokens = self.max_completion_tokens or self.max_new_tokens
        return self

    def id_field(self) -> str | None:
        return "return_token_ids" if self.return_token_ids else None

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

    def for_each_choice(
        self, requests: list[GenerateRequest], prompt_logprobs: int | None
    ) -> list[GenerateRequest]:
        """`n` copies of each prompt's request, one per choice. A seed is offset for each copy."""
        repeated = [request for request in requests for _ in range(self.n)]
        if prompt_logprobs is not None:
            scores = sum(len(request.prompt_ids) for request in repeated) * (prompt_logprobs + 1)
            fields.check_scores_size(self.prompt_logprobs_name, scores)
        return [_with_seed_offset(request, offset) for offset, request in enumerate(repeated)]


def _read_response_format(response_format: dict[str, Any]) -> Grammar | None:
    match response_format:
        case {"json_schema": {"schema": schema}} | {"schema": schema}:
            return grammars.read_grammar("json_schema", schema, "response_format")
        # TGI's clients put the JSON schema of response_format under `value`.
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


def _with_seed_offset(request: GenerateRequest, offset: int) -> GenerateRequest:
    if request.sampling is None or request.sampling.seed is None or offset == 0:
        return request
    seed = (request.sampling.seed + offset) % 2**64
    return replace(request, sampling=replace(request.sampling, seed=seed))
