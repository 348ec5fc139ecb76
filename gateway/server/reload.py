"""Reloading the config file. It is loaded on a thread, and takes effect whole or not at all."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

from gateway.errors import SetupError
from gateway.keys.keyring import Keyring
from gateway.model.registry import ModelRegistry
from gateway.server.config_file import ConfigFile
from gateway.settings import ServerSettings, Settings

log = logging.getLogger(__name__)

POLL_S = 0.5
# The settings for the whole gateway that a reload applies. The others need a restart.
RELOADABLE = {"api_key", "keys", "max_streams", "max_queue", "queue_timeout"}
NOT_RELOADED = "The config was not reloaded, and nothing has changed."


class Config(NamedTuple):
    """What a gateway serves, and to whom."""

    settings: Settings
    models: ModelRegistry
    keyring: Keyring

    @classmethod
    def load(cls, all_settings: Sequence[Settings], before: Self | None = None) -> Self:
        """Load each model that `before` does not already have, and check the keys against them."""
        models = ModelRegistry.load(all_settings, list(before.models) if before else [])
        keyring = Keyring(all_settings[0], models)
        if before and before.keyring and not keyring:
            raise SetupError("It has no keys, which would let anyone in. Restart to allow that.")
        return cls(all_settings[0], models, keyring)


def keep_fixed_settings(started: Settings, new: Settings) -> Settings:
    """`new`, with the values that the gateway started with where a change needs a restart."""
    fixed = {
        name: getattr(started, name) for name in ServerSettings.model_fields.keys() - RELOADABLE
    }
    for name in sorted(fixed):
        if getattr(new, name) != fixed[name]:
            log.warning("The new value of %s needs a restart.", name)
    return new.model_copy(update=fixed)


@contextmanager
def reloading(file: ConfigFile, config: Config, apply: Callable[[Config], None]) -> Iterator[None]:
    """Watch the file for the duration, and call `apply` on a thread with each config that loads."""
    stopped = threading.Event()

    def watch() -> None:
        nonlocal config
        while not stopped.wait(POLL_S):
            try:
                if file.poll():
                    apply(new := Config.load(file.settings(), config))
                    config = new
            except SetupError as error:
                log.error("%s %s", NOT_RELOADED, error)
            except Exception:
                log.exception(NOT_RELOADED)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
