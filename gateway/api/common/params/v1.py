"""The request fields and conventions that every generating route under `/v1` shares."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, Field

from gateway.api.common.params import fields
from gateway.api.common.params.generation import GenerationParams
from gateway.api.common.params.normalize import Normalizer
from gateway.errors import InvalidRequest
from gateway.model.limits import INT32_MAX
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.request import Side, Truncation

# The generation parameters that have another name on /v1, where vLLM's names are used.
RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "include_stop": "include_stop_str_in_output",
    "truncate": "truncate_prompt_tokens",
}
# Request fields that are refused on /v1, although unknown ones are ignored, because these would
# change the answer. Each is accepted only with one of its listed values, which ask for nothing.
# tests/api/common/params/test_field_table.py classes every field that the SDKs and vLLM have.
UNSUPPORTED_EVERYWHERE: dict[str, list[Any]] = {
    "media_io_kwargs": [{}],
    "mm_processor_kwargs": [{}],
    "priority": [0],
    # Other servers' fields for choosing a LoRA adapter. Here an adapter is chosen only by name.
    **{name: [] for name in ("lora", "lora_id", "lora_path", "lora_request", "lora_task_id")},
}
UNSUPPORTED_IN_GENERATION: dict[str, list[Any]] = UNSUPPORTED_EVERYWHERE | {
    "audio": [],
    "chat_template": [],
    "ec_transfer_params": [{}],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "grammar": [],
    "guided_whitespace_pattern": [],
    "kv_transfer_params": [{}],
    "logits_processors": [[]],
    "logprob_token_ids": [[]],
    "max_tool_calls": [],
    "modalities": [["text"]],
    "moderation": [],
    "prompt_cache_options.prewarm": [False],
    "prompt_embeds": [],
    "reasoning.experimental": [{}],
    "reasoning.mode": ["standard"],
    "repetition_detection": [],
    "return_mm_kwargs": [False],
    "return_prompt_text": [False],
    "return_token_ids": [False],
    "return_token_offsets": [False],
    "return_tokens_as_token_ids": [False],
    "return_weight_versions": [False],
    "routed_experts_prompt_start": [0],
    "structural_tag": [],
    "suffix": [""],
    "thinking_token_budget": [-1],
    "use_beam_search": [False],
    "vllm_xargs": [{}],
    "watermarking": [False],
    "web_search_options": [],
}
# Special values, each with its replacement. To vLLM's clients, a top_k of -1 means no limit and a
# seed of -1 means no seed. A top_p of 0 leaves only the likeliest token.
SENTINELS = {"top_k": (-1, 0), "seed": (-1, None), "top_p": (0, 1e-9)}
WHAT_FITS = -1  # The value of truncate_prompt_tokens that keeps as much of the prompt as fits.


class V1Params(GenerationParams):
    """The base class of the `/v1` bodies. They sample by default, and ignore unknown fields."""

    # A route's aliases and refused fields, which a subclass sets. `Normalizer` explains each.
    aliases: ClassVar[Mapping[str, str]] = {}
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = UNSUPPORTED_IN_GENERATION
    misplaced: ClassVar[Mapping[str, str]] = {}

    model_config = ConfigDict(alias_generator=lambda name: RENAMED.get(name, name))

    truncate: fields.PositiveOrMinusOne | None = Field(
        None, description="Keep only N tokens of the prompt. -1 keeps as many as fit."
    )
    truncation_side: Side = Field(
        "left", description="The side from which truncate_prompt_tokens cuts the prompt."
    )
    seed: fields.SignedSeed | None = Field(
        None, description="The sampling seed. If it is absent or -1, a random one is used."
    )

    @classmethod
    def read(cls, models: ModelRegistry, body: dict[str, Any]) -> tuple[Model, Self]:
        """The model that a body names, and its parameters with that model's sampling defaults."""
        adapter_names = (body.get("lora_name"), body.get("adapter_id"))
        if all(adapter_names) and adapter_names[0] != adapter_names[1]:
            raise InvalidRequest("lora_name and adapter_id name different adapters. Give one.")
        model = models.named(body.get("model"), adapter_names[0] or adapter_names[1])
        normalizer = _normalizer(cls)
        pairs = chain(model.sampling_defaults().items(), body.items())
        params: Self = normalizer.validate(normalizer.normalize(pairs))
        if params.truncate == WHAT_FITS:
            params.truncate = model.limits.room_for_prompt(params._reserved_output_tokens())
        return model, params

    def wants_sampling(self) -> bool:
        return True

    def prompt_truncation(self) -> Truncation | None:
        return Truncation(self.truncate, self.truncation_side) if self.truncate else None

    def _reserved_output_tokens(self) -> int:
        """How much of the context to keep for the output when truncating a prompt to what fits."""
        if self.max_new_tokens is None and self.default_max_tokens == INT32_MAX:
            return self.min_new_tokens or 1
        return self.max_new_tokens or self.default_max_tokens


@cache
def _normalizer(params_type: type[V1Params]) -> Normalizer[Any]:
    return Normalizer(
        params_type=params_type,
        aliases={"adapter_id": "lora_name", **params_type.aliases},
        unsupported=params_type.unsupported,
        misplaced=params_type.misplaced,
        sentinels=SENTINELS,
        ignores_unknown=True,
    )
