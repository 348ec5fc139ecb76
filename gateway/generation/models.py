"""The models that one gateway serves."""

from collections.abc import Iterator, Sequence

from gateway.errors import UnknownModel
from gateway.generation.model import Model


class Models:
    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models)

    def named(self, name: str | None) -> Model:
        """By a served name, or else by Triton's; with no name, the first."""
        served = (model for model in self if name is None or name in model.names)
        on_triton = (model for model in self if name == model.settings.model)
        if model := next(served, None) or next(on_triton, None):
            return model
        known = ", ".join(repr(name) for model in self for name in model.names)
        raise UnknownModel(f"There is no model {str(name)[:100]!r}. This gateway serves {known}.")
