"""Triton's vLLM backend: text in, vLLM's own options as JSON, and text or token ids out."""

import json
from functools import partial
from typing import Any, ClassVar

from gateway.errors import InvalidRequest, Unsupported, quoted
from gateway.request import EmbedRequest, GenerateRequest, Grammar, GrammarEngine, Request
from gateway.tokenizer import Tokenizer
from gateway.triton.dialects.abilities import ABILITIES
from gateway.triton.dialects.base import BackendStops, Dialect, EncodedRequest, spellings
from gateway.triton.dialects.text import report_tensors
from gateway.triton.dialects.vllm_readers import VllmTextReader, read_embedding, read_ids

# The features that need token ids, which vLLM gives only inside its `logprobs` output.
NEED_IDS = {"stop_token_ids", "logprobs", "top_logprobs"}
# The features that this backend lacks. It passes logit_bias's ids on as text, which vLLM rejects.
LACKS = {"token_id_prompts", "logit_bias", "prompt_logprobs", "allowed_token_ids", "cache_salt"}
MAX_TEMPERATURE = MAX_PENALTY = 2
# Newer vLLM releases refuse more stop strings than this. The gateway matches all of them itself.
MAX_STOP_STRINGS = 4


class Vllm(Dialect):
    """A model of Triton's vLLM backend."""

    name = "vllm"
    title = "Triton's vLLM backend"
    identified_by: ClassVar = {"sampling_parameters"}
    supports: ClassVar[dict[str, list[str]]] = (
        {name: [] for name in ABILITIES.keys() - LACKS}
        | {name: ["return_logprobs"] for name in NEED_IDS}
        | {"images": ["image"], "embeddings": ["embedding_request"]}
    )

    @property
    def reports_context_size(self) -> bool:
        return not self.served.max_total_tokens

    @property
    def release(self) -> str:
        if self._has_structured_outputs():
            return "Triton 25.11 or later"
        reports_finish = "return_finish_reason" in self.signature.inputs
        return "Triton 24.12 to 25.10" if reports_finish else "Triton before 24.12"

    @property
    def grammar_engine(self) -> GrammarEngine:
        # vLLM may be set to use llguidance, but Triton's config does not show that.
        is_recent = self._has_structured_outputs()
        return GrammarEngine.XGRAMMAR if is_recent else GrammarEngine.OLD_XGRAMMAR

    def _why_missing(self, ability: str) -> str | None:
        if ability in NEED_IDS and self.tokenizer.decoding_error:
            return "the gateway cannot decode this tokenizer's ids"
        if ability == "images" and not self.served.max_images:
            return "the gateway was started without --max-images"
        return super()._why_missing(ability)

    def check(self, request: Request) -> None:
        super().check(request)
        if isinstance(request, GenerateRequest):
            if "logprobs" not in self.abilities:
                self._refuse_special_token_stops(request)
            check_ranges(request)
            check_bad_words(self.tokenizer, request.bad_words)
            self._check_minimum_fits(request)
        elif request.adapter:
            raise InvalidRequest(
                f"{self.title} ignores adapters for embeddings. Name the base model."
            )

    def _encode(self, request: GenerateRequest, stops: BackendStops) -> EncodedRequest:
        with_ids = "logprobs" in self.abilities and self._needs_ids(request)
        # vLLM can stop on single token ids and on strings, but not on sequences of ids.
        stop_words = [word for word in stops.words if len(word) == 1]
        stop_ids = [i for (i,) in stop_words if with_ids or i in self.tokenizer.end_ids]
        # Send no stop strings if the output shows special tokens, such as tool-call markers: vLLM
        # would match a string inside or across one, where the gateway sees no stop.
        shows_special = ABILITIES["special_tokens"].is_needed_by(request)
        is_ambiguous = request.rules.marked_ids or (with_ids and shows_special)
        stop_strings = [] if is_ambiguous else list(stops.strings[:MAX_STOP_STRINGS])

        parameters = self._decoding_parameters(request) | {
            "skip_special_tokens": False if shows_special else None,
            "stop": stop_strings or None,
            "include_stop_str_in_output": True if stop_strings else None,
            "stop_token_ids": stop_ids or None,
            "lora_name": request.adapter and request.adapter.name,
            "logprobs": request.top_logprobs if with_ids else None,
        }
        # vLLM fails a request with a key that it does not know, so only the needed keys are sent.
        needed = {key: value for key, value in parameters.items() if value is not None}
        inputs, outputs = report_tensors(self.signature)
        inputs |= {
            "text_input": self._text_input(request),
            "sampling_parameters": json.dumps(needed),
            "stream": self.streams,
            "image": request.images or None,
            "return_logprobs": with_ids or None,
        }
        inputs |= self.signature.declared({"exclude_input_in_output": True})
        message = self.signature.request(inputs, [*outputs, "logprobs"] if with_ids else outputs)
        if not with_ids:
            return EncodedRequest(message, None, VllmTextReader(stop_strings))
        # If vLLM stops on a special token that the gateway did not name, that is vLLM's own EOS.
        unknown_end_ids = self.tokenizer.special_ids.difference(stop_ids, self.tokenizer.end_ids)
        reader = partial(read_ids, request, unknown_end_ids)
        return EncodedRequest(message, None, reader, stop_words)

    def _encode_embedding(self, request: EmbedRequest) -> EncodedRequest:
        options = {"dimensions": [request.dimensions]} if request.dimensions else {}
        embedding = {"input": list(request.prompt_ids), "pooling_params": options}
        inputs = {"text_input": "", "embedding_request": json.dumps(embedding)}
        message = self.signature.request(inputs, ["text_output"])
        return EncodedRequest(message, None, read_embedding)

    def _needs_ids(self, request: GenerateRequest) -> bool:
        """Whether a request needs vLLM to return token ids as well as text.

        Ids are asked for only when needed, because they cost vLLM a log-softmax for each token.
        """
        rules, special_ids = request.rules, self.tokenizer.special_ids
        return (
            any(ABILITIES[name].is_needed_by(request) for name in (*NEED_IDS, "special_tokens"))
            or (len(self.tokenizer.end_ids) > 1 and not rules.ignore_eos)
            or any(not special_ids.isdisjoint(self.tokenizer.encode(stop)) for stop in rules.stop)
        )

    def _decoding_parameters(self, request: GenerateRequest) -> dict[str, Any]:
        rules, sampling = request.rules, request.sampling
        # Send a seed only if the client gave one: it turns vLLM's fast sampler off for the whole
        # batch.
        seed = sampling.seed if sampling else None
        parameters: dict[str, Any] = {
            "max_tokens": rules.max_new_tokens,
            "min_tokens": rules.min_new_tokens or None,
            "ignore_eos": rules.ignore_eos or None,
            "temperature": sampling.temperature if sampling else 0,
            "top_k": sampling and sampling.top_k,
            "top_p": sampling and sampling.top_p,
            "min_p": (sampling and sampling.min_p) or None,
            "seed": seed and seed % 2**63,  # vLLM keeps a seed in a signed integer.
            "repetition_penalty": request.repetition_penalty,
            "presence_penalty": request.presence_penalty,
            "frequency_penalty": request.frequency_penalty,
            "bad_words": request.bad_words or None,
        }
        if request.grammar:
            key = "structured_outputs" if self._has_structured_outputs() else "guided_decoding"
            parameters[key] = json.dumps(_guide(request.grammar))
        return parameters

    def _check_minimum_fits(self, request: GenerateRequest) -> None:
        """Refuse a minimum length that may not fit vLLM's context, on which vLLM would hang."""
        room = self.served.max_total_tokens or self.facts.room
        least = request.rules.min_new_tokens
        if least and len(request.prompt_ids) + least > room:
            raise Unsupported(
                "min_new_tokens",
                f"and the prompt do not fit in the backend's {room}-token context."
                if room
                else "is unsafe to send, because vLLM has not told its context size. Leave it out, "
                "or set --max-total-tokens on the gateway.",
            )

    def _has_structured_outputs(self) -> bool:
        # vLLM renamed guided_decoding to structured_outputs. No tensor shows the rename, but the
        # embedding_request input was added in the same month, so it serves as the sign.
        return "embedding_request" in self.signature.inputs


def check_bad_words(tokenizer: Tokenizer, words: tuple[str, ...]) -> None:
    """Refuse a bad word that vLLM would not ban both with and without a leading space."""
    for word in words:
        bare, spaced = (
            tokenizer.encode_prompt(prefix + word.lstrip(), add_special_tokens=False)
            for prefix in ("", " ")
        )
        # vLLM bans a word's spaced form only if it has as many tokens, and another first one.
        bans_spaced = len(spaced) == len(bare) and spaced[:1] != bare[:1]
        banned = [bare, spaced] if bans_spaced else [bare]
        wanted = map(tokenizer.encode, spellings([word]))
        if not (word.strip() and all(ids in banned for ids in wanted)):
            raise InvalidRequest(
                f"bad_words cannot ban {quoted(word)} on this model. vLLM can ban only a word "
                "that has the same number of tokens with and without a leading space."
            )


def check_ranges(request: GenerateRequest) -> None:
    """Refuse a temperature or penalty outside vLLM's range, for which its error is misleading."""
    if request.sampling and request.sampling.temperature > MAX_TEMPERATURE:
        raise InvalidRequest(f"temperature must be at most {MAX_TEMPERATURE} on vLLM.")
    for name in ("presence_penalty", "frequency_penalty"):
        if abs(getattr(request, name) or 0) > MAX_PENALTY:
            raise InvalidRequest(f"{name} must be from -{MAX_PENALTY} to {MAX_PENALTY} on vLLM.")


def _guide(grammar: Grammar) -> dict[str, Any]:
    if grammar.kind == "json":
        return {"json_object": True}
    key = {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}[grammar.kind]
    return {key: grammar.text}
