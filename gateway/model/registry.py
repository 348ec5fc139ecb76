"""The models that one gateway serves."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Self

from gateway.errors import SetupError, UnknownModel
from gateway.model.model import Model, sources
from gateway.observability import request_record
from gateway.settings import Settings


class ModelRegistry:
    """Looks up served models by name."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models
        names = Counter(name for model in models for name in set(model.names))
        if shared := [name for name, count in names.items() if count > 1]:
            raise SetupError(f"Two models are named {shared[0]!r}: give each its own served_name.")

    @classmethod
    def load(cls, all_settings: Sequence[Settings], loaded: Sequence[Model] = ()) -> Self:
        """Load a model for each of the settings, or take it from `loaded` if it is unchanged."""

        def model_for(settings: Settings) -> Model:
            wanted = sources(settings)
            for model in loaded:
                if model.sources == wanted:
                    model.settings = settings  # Its max_streams may differ.
                    return model
            same = (m.tokenizer for m in loaded if _tokenizer(m.settings) == _tokenizer(settings))
            return Model(settings, next(same, None))

        return cls([model_for(settings) for settings in all_settings])

    def __len__(self) -> int:
        return len(self._models)

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models)

    def named(self, name: str | None) -> Model:
        """The model with this served name, or else this Triton name. None means the first model.

        The name goes into the request's record, so that a later refusal's log line has it.
        """
        served = (model for model in self if name is None or name in model.names)
        on_triton = (model for model in self if name == model.settings.model)
        model = next(served, None) or next(on_triton, None)
        request_record.current().model = model.names[0] if model else str(name)[:100]
        if model:
            return model
        known = ", ".join(repr(name) for model in self for name in model.names)
        raise UnknownModel(f"There is no model {str(name)[:100]!r}. This gateway serves {known}.")


def _tokenizer(settings: Settings) -> tuple[str, list[int]]:
    return settings.tokenizer, settings.eos_token_ids
