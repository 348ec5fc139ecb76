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
    # Each model's settings as the operator gave them, before any were discovered from Triton.
    given: Sequence[Settings]
    undecided: Undecided | None  # Why the model or its tokenizer is not yet known from Triton.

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
        models = ModelRegistry.load(complete, list(before.models) if before else [])
        keyring = Keyring(given[0], models)
        if before and before.keyring and not keyring:
            raise SetupError("It has no keys, which would let anyone in. Restart to allow that.")
        if before and before.models and not models:
            raise SetupError(f"It names no tokenizer. {undecided}")
        return cls(given[0], models, keyring, given, undecided)
