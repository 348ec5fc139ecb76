"""The parameters that all wire formats share, and how they become a `Request`."""

import secrets

from pydantic import BaseModel, Field

from gateway.api.params import fields as types
from gateway.errors import InvalidRequest
from gateway.model.model import Model
from gateway.request import Grammar, Request, Rules, Sampling


class GenerationParams(BaseModel):
    model: str | None = Field(None, description="A served name, or Triton's name for the model.")
    add_special_tokens: bool = Field(True, description="Add a BOS, if the tokenizer has one.")
    truncate: types.Positive | None = Field(None, description="Keep the prompt's last N tokens.")
    max_new_tokens: types.Positive | None = Field(None, description="The most tokens to generate.")
    min_new_tokens: types.Count = Field(0, description="So many first tokens complete no stop.")
    ignore_eos: bool = Field(False, description="Go on past the end of text.")
    stop: types.Words = Field([], description="Strings that end the text, wherever they occur.")
    stop_token_ids: types.StopIds = Field([], description="Ids that end the text.")
    stop_token_sequences: types.StopSequences = Field(
        [], description="Exact sequences of ids that end the text."
    )
    include_stop: bool = Field(False, description="Keep the stop in the text.")
    skip_special_tokens: bool = Field(True, description="Special tokens add no text.")
    temperature: types.Temperature | None = Field(None, description="0 is greedy.")
    top_k: types.Count | None = Field(None, description="0 is no limit.")
    top_p: types.TopP | None = None
    seed: types.Seed | None = Field(None, description="Drawn if absent.")
    repetition_penalty: types.RepetitionPenalty | None = None
    presence_penalty: types.Penalty | None = None
    frequency_penalty: types.Penalty | None = None
    bad_words: types.Words = Field([], description="Banned, with and without a leading space.")
    stream: bool = Field(False, description="Answer with server-sent events.")

    def request(
        self,
        model: Model,
        prompt: str | list[int],
        *,
        default_limit: int,
        sampled: bool,
        grammar: Grammar | None = None,
        logprobs: bool = False,
    ) -> Request:
        if grammar and (self.ignore_eos or self.min_new_tokens or any(self.bad_words)):
            raise InvalidRequest(
                "A grammar cannot go with ignore_eos, bad_words or a minimum of tokens, because "
                "they could leave no token legal."
            )
        prompt_ids, prompt_text = model.prompt(
            prompt, add_special_tokens=self.add_special_tokens, truncate=self.truncate
        )
        limit = model.limits.new_tokens(len(prompt_ids), self.max_new_tokens, default_limit)
        return Request(
            prompt_ids=prompt_ids,
            prompt_text=prompt_text,
            rules=self._rules(model, limit),
            sampling=self._sampling() if sampled else None,
            # A neutral value asks for nothing, so it needs no input of the model.
            repetition_penalty=None if self.repetition_penalty == 1 else self.repetition_penalty,
            presence_penalty=self.presence_penalty or None,
            frequency_penalty=self.frequency_penalty or None,
            bad_words=tuple(filter(None, self.bad_words)),
            logprobs=logprobs,
            grammar=grammar,
        )

    def _rules(self, model: Model, limit: int) -> Rules:
        if self.min_new_tokens > limit:
            name = type(self).model_fields["min_new_tokens"].alias or "min_new_tokens"
            raise InvalidRequest(f"{name} ({self.min_new_tokens}) is over the limit of {limit}.")
        model.check_ids(self.stop_token_ids, "stop_token_ids")
        for ids in self.stop_token_sequences:
            model.check_ids(ids, "stop_token_sequences")
        id_stops = [(i,) for i in self.stop_token_ids] + list(map(tuple, self.stop_token_sequences))
        if (count := len(self.stop) + len(id_stops)) > types.MAX_STOPS:
            raise InvalidRequest(f"There are {count} stops; the limit is {types.MAX_STOPS} in all.")
        return Rules(
            max_new_tokens=limit,
            min_new_tokens=self.min_new_tokens,
            stop=tuple(filter(None, self.stop)),
            stop_token_sequences=tuple(filter(None, id_stops)),
            include_stop=self.include_stop,
            skip_special_tokens=self.skip_special_tokens,
            ignore_eos=self.ignore_eos,
        )

    def _sampling(self) -> Sampling | None:
        temperature = 1.0 if self.temperature is None else self.temperature
        if temperature < types.LEAST_TEMPERATURE:
            return None
        # Not all 64 bits: a drawn seed is reported, and JavaScript would round it.
        seed = secrets.randbits(53) if self.seed is None else self.seed
        return Sampling(
            seed=seed, temperature=temperature, top_k=self.top_k or None, top_p=self.top_p or 1.0
        )
