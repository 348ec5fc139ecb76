"""The generation parameters that all APIs share, and how they become a `Generation`."""

import secrets
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from gateway.api.common.params import fields
from gateway.api.common.params.normalize import Params
from gateway.chat.prepared import PreparedChat
from gateway.errors import InvalidRequest, Unsupported
from gateway.generation.generation import Generation
from gateway.model import routing_keys
from gateway.model.model import Model
from gateway.request import GenerateRequest, Grammar, Rules, Sampling, ScoreRequest, Truncation

MAX_GRAMMAR_BYTES = 256 * 1024


class GenerationParams(Params):
    """The base class of each API's request body for generating text."""

    # The token limit of a request that sets none. It is lowered to what fits in the context.
    default_max_tokens: ClassVar[int] = 1024
    # The request fields that errors name if top logprobs or prompt logprobs are unavailable.
    top_logprobs_name: ClassVar[str] = "top_logprobs"
    prompt_logprobs_name: ClassVar[str] = "prompt_logprobs"
    reports_seed: ClassVar[bool] = False  # Whether the reply says which seed was used.

    add_special_tokens: bool = Field(
        True, description="Start a text prompt with a BOS token, if the tokenizer adds one."
    )
    truncate: fields.Positive | None = Field(
        None, description="Keep only the prompt's last N tokens."
    )
    max_new_tokens: fields.Positive | None = Field(
        None, description="The maximum number of tokens to generate."
    )
    min_new_tokens: fields.Count = Field(
        0,
        description="The minimum number of tokens to generate before a stop or EOS can end the "
        "output.",
    )
    ignore_eos: bool = Field(False, description="Keep generating after an EOS token.")
    stop: fields.Words = Field(
        default_factory=list,
        description="Strings that end the output wherever they occur, however it is tokenized.",
    )
    stop_token_ids: fields.StopIds = Field(
        default_factory=list, description="Token ids that each end the output."
    )
    stop_token_sequences: fields.StopSequences = Field(
        default_factory=list, description="Exact sequences of token ids that each end the output."
    )
    include_stop: bool = Field(False, description="Keep the matched stop at the end of the text.")
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the text.")
    temperature: fields.Temperature | None = Field(
        None, description="The sampling temperature. 0 means greedy decoding."
    )
    top_k: fields.Count | None = Field(
        None, description="Sample from only the k most likely tokens. 0 means no limit."
    )
    top_p: fields.TopP | None = Field(
        None, description="Sample from the most likely tokens whose probabilities add up to this."
    )
    min_p: fields.MinP = Field(
        0, description="Sample only from tokens at least this share as likely as the likeliest."
    )
    seed: fields.Seed | None = Field(None, description="The sampling seed. Default: a random one.")
    repetition_penalty: fields.RepetitionPenalty | None = Field(
        None, description="Above 1, makes tokens that have already occurred less likely."
    )
    presence_penalty: fields.Penalty | None = Field(
        None, description="Subtracted from the logit of each token that has already occurred."
    )
    frequency_penalty: fields.Penalty | None = Field(
        None, description="Subtracted from a token's logit once for each time it has occurred."
    )
    logit_bias: fields.LogitBias | None = Field(
        None, description="Numbers from -100 to 100 to add to the logits, by token id."
    )
    allowed_token_ids: fields.AllowedIds | None = Field(
        None, description="The only token ids that the model may generate."
    )
    bad_words: fields.Words = Field(
        default_factory=list,
        description="Words that the model may not generate, with or without a leading space.",
    )
    prompt_cache_key: str | None = Field(
        None, description="Requests with the same key go to the same replica, to use its KV cache."
    )
    stream: bool = Field(False, description="Stream the reply as server-sent events.")

    def wants_sampling(self) -> bool:
        """Whether to sample. In TGI's and Triton's APIs, decoding is greedy unless asked."""
        return bool(self.temperature or self.top_k or self.top_p or self.min_p)

    def prompt_truncation(self) -> Truncation | None:
        return Truncation(self.truncate) if self.truncate else None

    def id_field(self) -> str | None:
        """The field that asks for token ids in the reply, if the request sets one."""
        return None

    def request_for(
        self,
        model: Model,
        prompt: str | list[int] | PreparedChat,
        *,
        grammar: Grammar | None = None,
        logprobs: bool = False,
        top_logprobs: int = 0,
    ) -> GenerateRequest:
        """Tokenize `prompt`, and check it and these parameters against the model's limits.

        A `PreparedChat` brings its own text and grammar.
        """
        chat = None
        if isinstance(prompt, PreparedChat):
            chat, grammar, prompt = prompt, prompt.grammar, prompt.prompt
        if grammar:
            self._check_grammar(grammar)
        if self.allowed_token_ids:
            model.check_ids(self.allowed_token_ids, "allowed_token_ids")
            self._check_has_no_bans("allowed_token_ids", "min_new_tokens", "bad_words")
        if chat and chat.images:
            self._check_can_have_images()
        prompt_ids, prompt_text = model.prompts.encode(
            prompt,
            add_special_tokens=self.add_special_tokens,
            is_chat=chat is not None,
            truncation=(truncation := self.prompt_truncation()),
        )
        if chat and truncation and truncation.side == "right":
            chat = chat.cut_to(prompt_text or "")
        limit = self._output_limit(model, len(prompt_ids))
        if top_logprobs and self.max_new_tokens is None:
            limit = min(limit, model.max_scored_tokens or limit)
        rules = self._rules(model, limit)
        return GenerateRequest(
            prompt_ids=prompt_ids,
            prompt_text=prompt_text,
            rules=chat.extend_rules(rules) if chat else rules,
            sampling=self._sampling(),
            # A penalty with no effect is dropped, so a backend that lacks it can serve the request.
            repetition_penalty=None if self.repetition_penalty == 1 else self.repetition_penalty,
            presence_penalty=self.presence_penalty or None,
            frequency_penalty=self.frequency_penalty or None,
            bad_words=tuple(filter(None, self.bad_words)),
            logit_bias=self._logit_bias(model),
            allowed_token_ids=self.allowed_token_ids or (),
            cache_salt=self.cache_salt,
            returns_ids=bool(self.id_field()),
            logprobs=logprobs,
            top_logprobs=top_logprobs,
            adapter=model.adapter,
            images=chat.images if chat else (),
            streamed=self.stream,
            grammar=grammar,
            routing_key=self._routing_key(model, prompt_ids, chat),
        )

    def generation_for(
        self,
        model: Model,
        request: GenerateRequest,
        *,
        chat: PreparedChat | None = None,
        prompt_logprobs: int | None = None,
        only_scores: bool = False,
    ) -> Generation:
        """Create a request's `Generation`. If the model lacks a feature, name the caller's field.

        If `prompt_logprobs` is set, the prompt is scored first, with that many top logprobs.
        """
        scoring = None
        if prompt_logprobs is not None:
            scoring = ScoreRequest(
                prompt_ids=request.prompt_ids,
                adapter=request.adapter,
                cache_salt=request.cache_salt,
                top_logprobs=prompt_logprobs,
            )
        try:
            if scoring and only_scores:
                return Generation(model, scoring)
            return Generation(model, request, chat=chat, scoring=scoring)
        except Unsupported as error:
            subject = self._field_names(request).get(error.subject, error.subject)
            raise Unsupported(subject, error.problem) from None

    def chat_generation(self, model: Model, chat: PreparedChat) -> Generation:
        return self.generation_for(model, self.request_for(model, chat), chat=chat)

    def _routing_key(
        self, model: Model, prompt_ids: Sequence[int], chat: PreparedChat | None
    ) -> bytes | None:
        if model.settings.routing != "prefix":
            return None
        key: bytes | None
        if self.prompt_cache_key:
            key = routing_keys.of_text(self.prompt_cache_key)
        elif chat:
            key = routing_keys.of_chat(chat.messages)
        else:
            key = routing_keys.of_prompt(prompt_ids, model.tokenizer.end_ids)
        return routing_keys.with_adapter(key, model.adapter)

    def _logit_bias(self, model: Model) -> dict[int, float] | None:
        if not self.logit_bias:
            return None
        biases = {int(token_id): bias for token_id, bias in self.logit_bias.items()}
        model.check_ids(list(biases), "logit_bias")
        return biases

    def _check_can_have_images(self) -> None:
        used = [
            self.name_of(name) for name in ("truncate", "min_new_tokens") if getattr(self, name)
        ]
        if name := next(iter(used), self.id_field()):
            raise InvalidRequest(
                f"{name} cannot be combined with images, because only the backend knows how many "
                "tokens they take."
            )

    def _output_limit(self, model: Model, prompt_tokens: int) -> int:
        asked, default = self.max_new_tokens, self.default_max_tokens
        return model.limits.output_limit(prompt_tokens, asked, default)

    def _check_grammar(self, grammar: Grammar) -> None:
        if len(grammar.text.encode()) > MAX_GRAMMAR_BYTES:
            raise InvalidRequest(
                f"{grammar.field_name} is over the size limit for structured output, which is "
                f"{MAX_GRAMMAR_BYTES // 1024} KiB."
            )
        bans = "ignore_eos", "min_new_tokens", "bad_words", "allowed_token_ids"
        self._check_has_no_bans(grammar.field_name, *bans)

    def _check_has_no_bans(self, field_name: str, *bans: str) -> None:
        """Refuse a field that limits the output together with another that bans some tokens."""
        for ban in bans:
            if getattr(self, ban) and (ban != "bad_words" or any(self.bad_words)):
                raise InvalidRequest(
                    f"{field_name} cannot be combined with {self.name_of(ban)}, because together "
                    "they could forbid every token."
                )

    def _rules(self, model: Model, limit: int) -> Rules:
        if self.min_new_tokens > limit:
            raise InvalidRequest(
                f"{self.name_of('min_new_tokens')} ({self.min_new_tokens}) is over this request's "
                f"limit of {limit} new tokens."
            )
        model.check_ids(self.stop_token_ids, "stop_token_ids")
        for ids in self.stop_token_sequences:
            model.check_ids(ids, "stop_token_sequences")
        id_stops = [(i,) for i in self.stop_token_ids] + list(map(tuple, self.stop_token_sequences))
        if (count := len(self.stop) + len(id_stops)) > fields.MAX_STOPS:
            raise InvalidRequest(
                f"The request has {count} stops; the limit is {fields.MAX_STOPS}, counting "
                "strings and token ids together."
            )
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
        if not self.wants_sampling() or temperature < fields.MIN_TEMPERATURE:
            return None
        seed = self.seed
        if seed is None and self.reports_seed:
            seed = secrets.randbits(53)  # Use 53 bits, as JavaScript rounds larger integers.
        return Sampling(
            seed=seed,
            temperature=temperature,
            top_k=self.top_k or None,
            top_p=self.top_p or 1.0,
            min_p=self.min_p,
        )

    def _field_names(self, request: GenerateRequest) -> dict[str, str]:
        """For each feature that a backend may lack, the request field to name in the error."""
        needs_special_tokens = "tools" if self.skip_special_tokens else "skip_special_tokens: false"
        if request.rules.has_special_tags:
            needs_special_tokens = 'Reasoning, which reasoning_effort "none" turns off,'
        # A text prompt needs to be sent as token ids only if it must lack its BOS token, which a
        # backend that takes text always adds.
        needs_ids = self.name_of("truncate" if self.add_special_tokens else "add_special_tokens")
        if request.prompt_text is None:
            needs_ids = "A prompt of token ids"
        return {
            "token_id_prompts": needs_ids,
            "stop_token_ids": self.id_field()
            or ("stop_token_ids" if self.stop_token_ids else "stop_token_sequences"),
            "min_new_tokens": self.name_of("min_new_tokens"),
            "special_tokens": needs_special_tokens,
            "sampling": "Sampling (temperature, top_k or top_p)",
            "top_logprobs": self.top_logprobs_name,
            "prompt_logprobs": self.prompt_logprobs_name,
            "lora": "A LoRA adapter",
            "images": "An image",
            "grammar": request.grammar.field_name if request.grammar else "grammar",
        }
