"""What a gateway serves and to whom, loaded whole from its settings."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.keys.keyring import Keyring
from gateway.model.discovery import Run, completed
from gateway.model.registry import ModelRegistry
from gateway.triton.client import Undecided, run_blocking


class Served(NamedTuple):
    """`given` has each model's settings. `undecided` says why Triton could not complete them."""

    settings: Settings
    models: ModelRegistry
    keyring: Keyring
    given: Sequence[Settings]
    undecided: Undecided | None

    @classmethod
    def load(
        cls, given: Sequence[Settings], before: Self | None = None, run: Run = run_blocking
    ) -> Self:
        """Load each model that `before` does not already have, and check the keys against them."""
        complete, undecided = [], None
        for settings in given:
            try:
                complete.append(completed(settings, run))
            except Undecided as reason:
                undecided = reason.with_traceback(None)
                if settings.tokenizer:  # Meanwhile, it waits for Triton's default model.
                    complete.append(settings)
        models = ModelRegistry.load(complete, list(before.models) if before else [])
        keyring = Keyring(given[0], models)
        if before and before.keyring and not keyring:
            raise SetupError("It has no keys, which would let anyone in. Restart to allow that.")
        if before and before.models and not models:
            raise SetupError(f"It names no tokenizer. {undecided}")
        return cls(given[0], models, keyring, given, undecided)
