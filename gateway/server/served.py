"""The models and API keys that a gateway serves, loaded together from its settings."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.keys.keyring import Keyring
from gateway.model.discovery import Run, completed
from gateway.model.registry import ModelRegistry
from gateway.triton.client import Undecided, run_blocking


class Served(NamedTuple):
    """One loaded configuration of the gateway, which a reload replaces whole."""

    settings: Settings
    models: ModelRegistry
    keyring: Keyring
    given: Sequence[Settings]  # Each model's settings, before Triton filled in the missing ones.
    undecided: Undecided | None  # Why Triton could not yet name a model or its tokenizer.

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
                if settings.tokenizer:  # Until Triton names a model, assume its default one.
                    complete.append(settings)
        models = ModelRegistry.load(complete, list(before.models) if before else [])
        keyring = Keyring(given[0], models)
        if before and before.keyring and not keyring:
            raise SetupError("It has no keys, which would let anyone in. Restart to allow that.")
        if before and before.models and not models:
            raise SetupError(f"It names no tokenizer. {undecided}")
        return cls(given[0], models, keyring, given, undecided)
