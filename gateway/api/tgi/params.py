"""The body of `/generate`, and how it becomes a `Request`."""

import functools
import logging
from itertools import chain
from typing import Any

from pydantic import Field

from gateway.api.params import fields as types
from gateway.api.params import grammars
from gateway.api.params.generation import GenerationParams
from gateway.errors import InvalidRequest
from gateway.model.model import Model
from gateway.request import Grammar, Request

log = logging.getLogger(__name__)

DEFAULT_LIMIT = 1024
ALIASES = {
    "prompt": "inputs",
    "text_input": "inputs",
    "max_tokens": "max_new_tokens",
    "stop_sequences": "stop",
    "stop_words": "stop",
}
# TGI's parameters that we cannot honour, each with the value at which it asks for nothing.
NEUTRAL: dict[str, Any] = {
    "adapter_id": None,
    "best_of": 1,
    "decoder_input_details": False,
    "top_n_tokens": 0,
    "watermark": False,
}
MISPLACED = {
    "requests": "requests belongs at the top of a call to /generate.",
    "parameters": "parameters cannot stand inside parameters.",
    "messages": "messages is not taken here. Send it to /v1/chat/completions.",
    "n": "n is not taken here. Send that many requests, or use /v1/completions.",
}


class Parameters(GenerationParams):
    inputs: types.Prompt = Field(description="The prompt: text, or token ids.")
    do_sample: bool = Field(False, description="Sample; so do temperature, top_k and top_p.")
    typical_p: float | None = Field(None, description="Ignored. LangChain always sends it.")
    grammar: dict[str, Any] | None = Field(
        None,
        description="What the output must fit.",
        json_schema_extra={"properties": {"type": {"enum": [*grammars.TYPES]}, "value": {}}},
    )
    details: bool = Field(False, description="List an unstreamed result's tokens, with logprobs.")
    logprobs: bool = Field(False, description="Give each token's log probability.")
    return_full_text: bool = Field(False, description="Start generated_text with the prompt.")

    def to_request(self, model: Model, *, streamed: bool) -> Request:
        if self.typical_p not in (None, 1):
            _warn_of_typical_p()
        can_score = "logprobs" in model.abilities
        return self.request(
            model,
            self.inputs,
            default_limit=DEFAULT_LIMIT,
            sampled=bool(self.do_sample or self.temperature or self.top_k or self.top_p),
            grammar=self._grammar(),
            logprobs=self.logprobs or (self.details and can_score and not streamed),
        )

    def _grammar(self) -> Grammar | None:
        if self.grammar is None:
            return None
        if strays := self.grammar.keys() - {"type", "value", "schema"}:
            raise InvalidRequest(
                f"A grammar has no {types.quoted(min(strays))}. It is like "
                '{"type": "json", "value": SCHEMA}.'
            )
        value = self.grammar.get("value", self.grammar.get("schema"))
        return grammars.read_grammar(self.grammar.get("type"), value)


NAMES = [*Parameters.model_fields, *ALIASES, *NEUTRAL, "parameters", "requests"]


def read_parameters(body: dict[str, Any], shared: dict[str, Any] | None = None) -> Parameters:
    """`shared` is the rest of a batch's body, which gives its members their defaults."""
    given = _gather(shared or {}) | _gather(body)
    fields = {field: value for field, (_, value) in given.items()}
    return types.validated(Parameters, fields, {field: name for field, (name, _) in given.items()})


def body_schema() -> dict[str, Any]:
    fields = Parameters.model_json_schema()["properties"]
    fields |= {a: fields[f] | {"title": a, "description": f"As {f}."} for a, f in ALIASES.items()}
    nested = {"type": "object", "description": "Any of the same fields.", "properties": fields}
    return {"type": "object", "properties": fields | {"parameters": nested}}


def _gather(body: dict[str, Any]) -> dict[str, tuple[str, Any]]:
    """Each field's name as given and its value, whether at the top or under `parameters`."""
    nested = body.get("parameters")
    if not isinstance(nested, dict | None):
        raise InvalidRequest("parameters must be an object.")
    given: dict[str, tuple[str, Any]] = {}
    for name, value in chain(body.items(), (nested or {}).items()):
        field = ALIASES.get(name, name)
        if value is None or value is nested:
            continue
        if name in NEUTRAL:
            if value != NEUTRAL[name]:
                raise InvalidRequest(f"{name} is not supported. Leave it out.")
        elif name in MISPLACED:
            raise InvalidRequest(MISPLACED[name])
        elif field not in Parameters.model_fields:
            raise types.unknown_name(name, NAMES)
        elif given.setdefault(field, (name, value))[1] != value:
            names = " and ".join(dict.fromkeys([given[field][0], name]))
            raise InvalidRequest(f"There are two different values for {names}. Give one.")
    return given


@functools.cache
def _warn_of_typical_p() -> None:
    log.warning("A request has typical_p, which Triton cannot apply: it is always ignored.")
