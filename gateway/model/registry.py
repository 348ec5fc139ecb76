"""The models that one gateway serves."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gateway.errors import SetupError, UnknownModel
from gateway.model.model import Model


class ModelRegistry:
    """Looks up served models by name."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models
        names = Counter(name for model in models for name in set(model.names))
        if shared := [name for name, count in names.items() if count > 1]:
            raise SetupError(f"Two models are named {shared[0]!r}: give each its own served_name.")

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models)

    def named(self, name: str | None) -> Model:
        """The model with this served name, or else this Triton name. None means the first model."""
        served = (model for model in self if name is None or name in model.names)
        on_triton = (model for model in self if name == model.settings.model)
        if model := next(served, None) or next(on_triton, None):
            return model
        known = ", ".join(repr(name) for model in self for name in model.names)
        raise UnknownModel(f"There is no model {str(name)[:100]!r}. This gateway serves {known}.")
