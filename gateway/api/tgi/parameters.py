"""The body of `/generate`, and how it becomes a `Request`."""

import functools
import logging
import secrets
from itertools import chain
from typing import Any

from pydantic import BaseModel, Field

from gateway.api import grammars
from gateway.api import validation as types
from gateway.errors import InvalidRequest
from gateway.generation.model import Model
from gateway.request import Grammar, Request, Rules, Sampling

log = logging.getLogger(__name__)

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


class Parameters(BaseModel):
    inputs: types.Prompt = Field(description="The prompt: text, or token ids.")
    model: str | None = Field(None, description="A served name, or Triton's name for the model.")
    add_special_tokens: bool = Field(True, description="Add a BOS, if the tokenizer has one.")
    truncate: types.Positive | None = Field(None, description="Keep the prompt's last N tokens.")
    max_new_tokens: types.Positive | None = Field(
        None, description="By default 1024, or the room left if that is less."
    )
    min_new_tokens: types.Count = Field(0, description="So many first tokens complete no stop.")
    ignore_eos: bool = Field(False, description="Go on past the end of text.")
    stop: types.Words = Field([], description="Strings that end the text, wherever they occur.")
    stop_token_ids: types.StopIds = Field([], description="Ids that end the text.")
    stop_token_sequences: types.StopSequences = Field(
        [], description="Exact sequences of ids that end the text."
    )
    include_stop: bool = Field(False, description="Keep the stop in the text.")
    skip_special_tokens: bool = Field(True, description="Special tokens add no text.")
    do_sample: bool = Field(False, description="Sample; so do temperature, top_k and top_p.")
    temperature: types.Temperature | None = Field(None, description="0 is greedy.")
    top_k: types.Count | None = Field(None, description="0 is no limit.")
    top_p: types.TopP | None = None
    typical_p: float | None = Field(None, description="Ignored. LangChain always sends it.")
    seed: types.Seed | None = Field(None, description="Drawn if absent; reported when sampling.")
    repetition_penalty: types.RepetitionPenalty | None = None
    presence_penalty: types.Penalty | None = None
    frequency_penalty: types.Penalty | None = None
    bad_words: types.Words = Field([], description="Banned, with and without a leading space.")
    grammar: dict[str, Any] | None = Field(
        None,
        description="What the output must fit.",
        json_schema_extra={"properties": {"type": {"enum": [*grammars.TYPES]}, "value": {}}},
    )
    details: bool = Field(False, description="List an unstreamed result's tokens, with logprobs.")
    logprobs: bool = Field(False, description="Give each token's log probability.")
    return_full_text: bool = Field(False, description="Start generated_text with the prompt.")
    stream: bool = Field(False, description="Answer with server-sent events.")

    def to_request(self, model: Model, *, streamed: bool) -> Request:
        model.check_name(self.model)
        if self.typical_p not in (None, 1):
            _warn_of_typical_p()
        prompt_ids = model.prompt_ids(
            self.inputs, add_special_tokens=self.add_special_tokens, truncate=self.truncate
        )
        return Request(
            prompt_ids=prompt_ids,
            rules=self._rules(model, len(prompt_ids)),
            sampling=self._sampling(),
            # A neutral value asks for nothing, so it needs no input of the model.
            repetition_penalty=None if self.repetition_penalty == 1 else self.repetition_penalty,
            presence_penalty=self.presence_penalty or None,
            frequency_penalty=self.frequency_penalty or None,
            bad_words=tuple(self.bad_words),
            logprobs=self.logprobs or (self.details and not streamed),
            grammar=self._grammar(),
        )

    def _rules(self, model: Model, prompt_tokens: int) -> Rules:
        limit = model.limits.new_tokens(prompt_tokens, self.max_new_tokens)
        if self.min_new_tokens > limit:
            raise InvalidRequest(
                f"min_new_tokens ({self.min_new_tokens}) is over max_new_tokens ({limit})."
            )
        model.check_ids(self.stop_token_ids, "stop_token_ids")
        for ids in self.stop_token_sequences:
            model.check_ids(ids, "stop_token_sequences")
        id_stops = [(i,) for i in self.stop_token_ids] + list(map(tuple, self.stop_token_sequences))
        if (count := len(self.stop) + len(id_stops)) > types.MAX_STOPS:
            raise InvalidRequest(f"There are {count} stops; the limit is {types.MAX_STOPS} in all.")
        return Rules(
            max_new_tokens=limit,
            min_new_tokens=self.min_new_tokens,
            stop=tuple(self.stop),
            stop_token_sequences=tuple(id_stops),
            include_stop=self.include_stop,
            skip_special_tokens=self.skip_special_tokens,
            ignore_eos=self.ignore_eos,
        )

    def _grammar(self) -> Grammar | None:
        if self.grammar is None:
            return None
        if strays := self.grammar.keys() - {"type", "value", "schema"}:
            raise types.unknown_name(min(strays), ["type", "value"])
        for name in ("ignore_eos", "min_new_tokens", "bad_words"):
            if getattr(self, name) not in (0, [], [""]):
                raise InvalidRequest(
                    f"{name} cannot go with a grammar, because it could leave no token legal."
                )
        value = self.grammar.get("value", self.grammar.get("schema"))
        return grammars.read_grammar(self.grammar.get("type"), value)

    def _sampling(self) -> Sampling | None:
        temperature = 1.0 if self.temperature is None else self.temperature
        asked = self.do_sample or self.temperature or self.top_k or self.top_p
        if not asked or temperature < types.LEAST_TEMPERATURE:
            return None
        # Not all 64 bits: a drawn seed is reported, and JavaScript would round it.
        seed = secrets.randbits(53) if self.seed is None else self.seed
        return Sampling(
            seed=seed, temperature=temperature, top_k=self.top_k or None, top_p=self.top_p or 1.0
        )


NAMES = [*Parameters.model_fields, *ALIASES, *NEUTRAL, "parameters", "requests"]


def read_parameters(body: dict[str, Any], shared: dict[str, Any] | None = None) -> Parameters:
    """`shared` is the rest of a batch's body, which gives its members their defaults."""
    given = _gather(shared or {}) | _gather(body)
    fields = {field: value for field, (_, value) in given.items()}
    return types.validated(Parameters, fields, {field: name for field, (name, _) in given.items()})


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
