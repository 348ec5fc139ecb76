"""The models that one gateway serves."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from gateway import request_context
from gateway.errors import BackendUnavailable, InvalidRequest, SetupError, UnknownModel
from gateway.model.model import Model
from gateway.model.source import ModelSource
from gateway.tokenizer import Tokenizer

NO_MODEL_YET = "The gateway is waiting for Triton to say what to serve. Its own log says why."


class ModelRegistry:
    """Looks up served models by name. Each LoRA adapter counts as a model."""

    def __init__(self, models: Sequence[Model], max_streams: Mapping[str, int] = {}) -> None:
        self._models = models
        # Each base model's limit on concurrent streams. It is not kept in the `Model`, because a
        # reload shares that object with the registry that is still in use.
        self.max_streams = max_streams
        names = Counter(name for model in models for name in set(model.names))
        # A model's name in Triton selects the base model, so no adapter may have that name.
        names.update(m.settings.model for m in models if m.adapter and m.settings.model in m.names)
        if shared := [name for name, count in names.items() if count > 1]:
            raise SetupError(
                f"Two models are named {shared[0]!r}: give each its own served_name or lora name."
            )

    @classmethod
    def load(cls, sources: Sequence[ModelSource], loaded: Sequence[Model] = ()) -> Self:
        """Load a model from each source, or take it from `loaded` if it is unchanged."""
        tokenizers = {model.tokenizer_source: model.tokenizer for model in loaded}

        def model_for(source: ModelSource) -> Model:
            wanted, end_ids = source.fingerprint(), source.settings.eos_token_ids
            for model in loaded:
                if model.fingerprint == wanted and not model.adapter:
                    return model
            if (name := source.tokenizer) in tokenizers:
                return Model(source, tokenizers[name].with_eos_token_ids(end_ids))
            tokenizers[name] = Tokenizer.load(name, eos_token_ids=end_ids)
            return Model(source, tokenizers[name])

        bases = list(map(model_for, sources))
        max_streams = {
            base.base_name: source.settings.max_model_streams
            for base, source in zip(bases, sources, strict=True)
            if source.settings.max_model_streams
        }
        return cls([each for base in bases for each in (base, *base.adapted)], max_streams)

    def __len__(self) -> int:
        return len(self._models)

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models)

    @property
    def base_models(self) -> list[Model]:
        return [model for model in self if not model.adapter]

    def base_name_of(self, model: Model) -> str | None:
        """The name of an adapter's base model, if this registry has that model too."""
        has_base = any(base.base_name == model.base_name for base in self.base_models)
        return model.base_name if model.adapter and has_base else None

    def named(self, name: str | None, adapter_name: str | None = None) -> Model:
        """Find a model by its served name, or else its name in Triton. None means the first model.

        The name goes into the request's context, so that a later refusal's log line has it.
        """
        by_name_alone = adapter_name in (None, "")
        model = self._find(name) if by_name_alone else self._adapted(name, adapter_name)
        request_context.current().model_name = model.names[0]
        # Refuse a model whose tokenizer does not match Triton's: even /tokenize would be wrong.
        if model.fleet.has_wrong_tokenizer:
            raise model.fleet.unavailable()
        return model

    def _find(self, name: str | None) -> Model:
        served = (model for model in self if name is None or name in model.names)
        on_triton = (model for model in self.base_models if name == model.settings.model)
        if model := next(served, None) or next(on_triton, None):
            return model
        if not self._models:
            raise BackendUnavailable(NO_MODEL_YET)
        known = ", ".join(repr(name) for model in self for name in model.names)
        raise _unknown("model", name, f"This gateway serves {known}.")

    def _adapted(self, name: str | None, adapter_name: str | None) -> Model:
        adapters = [model for model in self if model.adapter]
        if name is not None:
            named = self._find(name)
            if named.adapter and adapter_name not in named.names:
                raise InvalidRequest("model and lora_name (or adapter_id) name different adapters.")
            adapters = [model for model in adapters if model.base_name == named.base_name]
        for model in adapters:
            if adapter_name in model.names:
                return model
        known = ", ".join(repr(model.names[0]) for model in adapters)
        raise _unknown("adapter", adapter_name, f"This model has {known or 'none (--lora)'}.")


def _unknown(kind: str, name: object, advice: str) -> UnknownModel:
    request_context.current().model_name = shown = str(name)[:100]
    return UnknownModel(f"There is no {kind} {shown!r}. {advice}")
