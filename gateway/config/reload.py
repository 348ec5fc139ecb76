"""Reloading the config when its file changes, and while Triton has yet to name the model.

The config is loaded on a thread, and takes effect whole or not at all.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Protocol, TypeVar

from gateway.config.file import ConfigFile
from gateway.config.settings import ServerSettings, Settings
from gateway.errors import SetupError

log = logging.getLogger(__name__)

POLL_S = 0.5
# The wait before a failed model load is tried again. Each try may download or load a tokenizer.
RETRY_AFTER_ERROR_S = 30
# The settings for the whole gateway that a reload applies. The others need a restart.
RELOADABLE = {"api_key", "keys", "max_streams", "max_queue", "queue_timeout"}
NOT_RELOADED = "The config was not reloaded, and nothing has changed."


class Loaded(Protocol):
    """A loaded config, with the settings as the operator gave them in `given`.

    `undecided` is the error, if any, that kept the model from being discovered from Triton.
    """

    @property
    def given(self) -> Sequence[Settings]: ...
    @property
    def undecided(self) -> SetupError | None: ...


L = TypeVar("L", bound=Loaded)


def keep_fixed_settings(started: Settings, new: Settings) -> Settings:
    """The reloaded settings, except that those which need a restart keep their start-up values."""
    names = ServerSettings.model_fields.keys() - RELOADABLE
    fixed = {name: getattr(started, name) for name in names}
    for name in sorted(fixed):
        if getattr(new, name) != fixed[name]:
            log.warning("The new value of %s needs a restart.", name)
    return new.model_copy(update=fixed)


@contextmanager
def reloading(
    file: ConfigFile | None,
    config: L,
    load: Callable[[Sequence[Settings], L], L],
    apply: Callable[[L, bool], None],
) -> Iterator[None]:
    """Call `apply` on a thread with each new config, and with whether the file was reloaded."""
    stopped, last_problem = threading.Event(), str(config.undecided)
    next_try_at = 0.0

    def ask_triton_again() -> None:
        nonlocal config, last_problem, next_try_at
        problem: SetupError | None
        try:
            problem = (new := load(config.given, config)).undecided
        except SetupError as error:
            problem, next_try_at = error, monotonic() + RETRY_AFTER_ERROR_S
        if problem is None:
            apply(new, False)
            config = new
        elif str(problem) != last_problem:
            log.warning("%s", last_problem := str(problem))

    def watch() -> None:
        nonlocal config
        while (file or config.undecided) and not stopped.wait(POLL_S):
            try:
                if file and file.poll():
                    apply(new := load(file.settings(), config), True)
                    config = new
                if config.undecided and monotonic() > next_try_at:
                    ask_triton_again()
            except SetupError as error:
                log.error("%s %s", NOT_RELOADED, error)
            except Exception:
                log.exception(NOT_RELOADED)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
