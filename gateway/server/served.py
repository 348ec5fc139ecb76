"""The models and API keys that a gateway serves, loaded together from its settings."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.keys.keyring import Keyring
from gateway.model.discovery import Run, completed
from gateway.model.registry import ModelRegistry
from gateway.model.source import ModelSource
from gateway.triton.client import Undecided, run_blocking


class Served(NamedTuple):
    """One loaded configuration of the gateway, which a reload replaces whole."""

    settings: Settings
    models: ModelRegistry
    keyring: Keyring
    # Each model's settings as the operator gave them, before any were discovered from Triton.
    given: Sequence[Settings] = ()
    undecided: Undecided | None = None  # Why Triton has not yet told the model or its tokenizer.

    @classmethod
    def load(
        cls, given: Sequence[Settings], before: Self | None = None, run: Run = run_blocking
    ) -> Self:
        """Load the models and API keys, reusing the unchanged models of the config `before`."""
        complete, undecided = [], None
        for settings in given:
            try:
                complete.append(completed(settings, run))
            except Undecided as reason:
                undecided = reason.with_traceback(None)
                if settings.tokenizer:  # Until discovery succeeds, assume DEFAULT_TRITON_MODEL.
                    complete.append(settings)
        loaded = list(before.models) if before else []
        models = ModelRegistry.load(list(map(ModelSource, complete)), loaded)
        keyring = _keyring(given[0], models, before)
        keyring.check_fits(given[0], models)
        if loaded and not models:
            raise SetupError(f"It names no tokenizer. {undecided}")
        return cls(given[0], models, keyring, given, undecided)

    def with_keys_of(self, settings: Settings) -> Self:
        """This configuration with the API keys of another, whose models are still loading."""
        own = self.settings.model_copy(update={"keys": settings.keys, "api_key": settings.api_key})
        return self._replace(settings=own, keyring=_keyring(own, self.models, self))


def _keyring(settings: Settings, models: ModelRegistry, before: Served | None) -> Keyring:
    keyring = Keyring(settings, models)
    if before and before.keyring and not keyring:
        raise SetupError("It has no keys, which would let anyone in. Restart to allow that.")
    return keyring
