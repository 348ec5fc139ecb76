"""The request fields and conventions that every generating route under `/v1` shares."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, Field

from gateway.api.params import fields
from gateway.api.params.generation import GenerationParams
from gateway.api.params.normalize import Normalizer
from gateway.errors import InvalidRequest
from gateway.model.limits import INT32_MAX
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry

# The generation parameters that have another name on /v1, where vLLM's names are used.
RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "include_stop": "include_stop_str_in_output",
    "truncate": "truncate_prompt_tokens",
}
# The ways in which other servers take an adapter. Here it is chosen by name alone.
OTHER_LORA_FIELDS: dict[str, list[Any]] = {
    name: [] for name in ("lora", "lora_id", "lora_path", "lora_request", "lora_task_id")
}
# Unknown fields are ignored on /v1, but a field listed here would change the answer. It is refused
# unless it has one of its listed values, which ask for nothing.
UNSUPPORTED: dict[str, list[Any]] = OTHER_LORA_FIELDS | {
    "allowed_token_ids": [],
    "audio": [],
    "chat_template": [],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "grammar": [],
    "modalities": [["text"]],
    "suffix": [""],
    "use_beam_search": [False],
    "web_search_options": [],
}
# To vLLM's clients, -1 means "no limit" and "no seed". A top_p of 0 leaves the likeliest token.
SENTINELS = {"top_k": (-1, 0), "seed": (-1, None), "top_p": (0, 1e-9)}
WHAT_FITS = -1  # The value of truncate_prompt_tokens that keeps as much of the prompt as fits.


class V1Params(GenerationParams):
    """The base class of the `/v1` bodies. They sample by default, and ignore unknown fields."""

    # A subclass's rules for field names. `Normalizer` explains each.
    aliases: ClassVar[Mapping[str, str]] = {}
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = UNSUPPORTED
    misplaced: ClassVar[Mapping[str, str]] = {}

    model_config = ConfigDict(alias_generator=lambda name: RENAMED.get(name, name))

    truncate: fields.PositiveOrMinusOne | None = Field(
        None, description="Keep only the prompt's last N tokens. -1 keeps as many as fit."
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
