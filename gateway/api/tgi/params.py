"""The request body of `/generate`."""

import functools
import logging
from itertools import chain
from typing import Any

from pydantic import Field

from gateway.api.common.params import fields, grammars
from gateway.api.common.params.generation import GenerationParams
from gateway.api.common.params.normalize import Normalizer, Sent
from gateway.errors import InvalidRequest, quoted
from gateway.model.model import Model
from gateway.request import GenerateRequest, Grammar

log = logging.getLogger(__name__)

# LangChain's default typical_p, which it sends with every request although its user never chose it.
LANGCHAINS_TYPICAL_P = 0.95


class GenerateParams(GenerationParams):
    """One prompt and its parameters: a whole body of `/generate`, or one item of a batch."""

    top_logprobs_name = "top_n_tokens"
    prompt_logprobs_name = "decoder_input_details"
    reports_seed = True

    inputs: fields.Prompt = Field(description="The prompt, as text or as a list of token ids.")
    do_sample: bool = Field(
        False, description="Turn sampling on. Setting temperature, top_k or top_p also does."
    )
    typical_p: float | None = Field(
        None, description="Not applied. With sampling, only 1 and LangChain's 0.95 are accepted."
    )
    grammar: dict[str, Any] | None = Field(
        None,
        description="Structured output: a JSON schema, regex, list of choices or GBNF grammar.",
        json_schema_extra={"properties": {"type": {"enum": [*grammars.TYPES]}, "value": {}}},
    )
    details: bool = Field(
        False, description="List an unstreamed result's tokens, with their log probabilities."
    )
    logprobs: bool = Field(False, description="Return each token's log probability.")
    top_n_tokens: fields.Alternatives = Field(
        0, description="Return this many of the likeliest tokens at each position."
    )
    decoder_input_details: bool = Field(
        False, description="List the prompt's tokens with their log probabilities. Not streamed."
    )
    return_full_text: bool = Field(False, description="Start generated_text with the prompt.")

    def wants_sampling(self) -> bool:
        return self.do_sample or super().wants_sampling()

    def to_request(self, model: Model, *, streamed: bool) -> GenerateRequest:
        self.stream = streamed
        if self.typical_p not in (None, 1) and self.wants_sampling():
            if self.typical_p != LANGCHAINS_TYPICAL_P:
                raise InvalidRequest("typical_p is not supported. Leave it out.")
            _warn_of_typical_p()
        if self.decoder_input_details and streamed:
            raise InvalidRequest("decoder_input_details cannot be streamed. Leave one of them out.")
        self.details |= self.decoder_input_details
        details_have_logprobs = self.details and not streamed and "logprobs" in model.abilities
        return self.request_for(
            model,
            self.inputs,
            grammar=self._grammar(),
            logprobs=self.logprobs or details_have_logprobs or bool(self.top_n_tokens),
            top_logprobs=self.top_n_tokens,
        )

    def _grammar(self) -> Grammar | None:
        if self.grammar is None:
            return None
        if unknown := self.grammar.keys() - {"type", "value", "schema"}:
            raise InvalidRequest(
                f"grammar has the unknown key {quoted(min(unknown))}. It must be like "
                '{"type": "json", "value": SCHEMA}.'
            )
        value = self.grammar.get("value", self.grammar.get("schema"))
        return grammars.read_grammar(self.grammar.get("type"), value, "grammar")


NORMALIZER = Normalizer(
    params_type=GenerateParams,
    aliases={
        "adapter_id": "lora_name",
        "prompt": "inputs",
        "text_input": "inputs",
        "max_tokens": "max_new_tokens",
        "stop_sequences": "stop",
        "stop_words": "stop",
    },
    unsupported={"best_of": [1], "watermark": [False]},
    misplaced={
        "requests": "requests belongs at the top level of a body for /generate.",
        "parameters": "parameters cannot be nested inside parameters.",
        "messages": "This route does not take messages. Send them to /v1/chat/completions.",
        "n": "This route does not take n. Repeat the prompt in requests, or use /v1/completions.",
    },
    containers=["parameters", "requests"],
    refuses_conflicts=True,
)


def read_params(body: dict[str, Any], defaults: dict[str, Any] | None = None) -> GenerateParams:
    """Validate a `/generate` body or batch item. `defaults` has the fields beside `requests`."""
    return NORMALIZER.validate(_fields_of(defaults or {}) | _fields_of(body))


def body_schema() -> dict[str, Any]:
    properties = NORMALIZER.json_schema_properties()
    description = "Any of the top-level fields may be sent in this object instead."
    nested = {"type": "object", "description": description, "properties": properties}
    return {"type": "object", "properties": properties | {"parameters": nested}}


def _fields_of(body: dict[str, Any]) -> dict[str, Sent]:
    """A body's fields, whether they are at the top level or under `parameters`."""
    top_level = dict(body)
    nested = top_level.pop("parameters", None)
    if not isinstance(nested, dict | None):
        raise InvalidRequest("parameters must be an object.")
    return NORMALIZER.normalize(chain(top_level.items(), (nested or {}).items()))


@functools.cache
def _warn_of_typical_p() -> None:
    log.warning("A request has LangChain's default typical_p, which Triton cannot apply.")
