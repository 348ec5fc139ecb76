"""Reloading the config when its file changes, and while Triton has yet to name the model.

A config is loaded on a thread, and takes effect whole or not at all. If that is slow, as with a
frozen Triton or a download, its API keys take effect first, and are taken back should it fail.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import NamedTuple

from gateway.config.file import ConfigFile
from gateway.config.settings import ServerSettings, Settings
from gateway.errors import SetupError
from gateway.model.discovery import Run
from gateway.observability import metrics
from gateway.server.served import Served

log = logging.getLogger(__name__)

POLL_S = 0.5
# The wait before a failed model load is tried again. Each try may download or load a tokenizer.
RETRY_AFTER_ERROR_S = 30
# The settings for the whole gateway that a reload applies. The others need a restart.
RELOADABLE = {"api_key", "keys", "max_streams", "max_queue", "queue_timeout"}
NOT_RELOADED = "The config was not reloaded, and nothing has changed."


class Change(NamedTuple):
    """A new config that is yet to be loaded. `load` takes the one that it replaces."""

    settings: Settings
    load: Callable[[Served], Served]
    is_reload: bool  # Whether the operator asked for it, and so the log confirms it.


def changes_to(file: ConfigFile | None, run: Run) -> Callable[[], Change | None]:
    """A function that polls the operator's config file."""

    def poll() -> Change | None:
        if not (file and file.poll()):
            return None
        given = file.settings()
        return Change(given[0], partial(Served.load, given, run=run), is_reload=True)

    return poll


class Reloader:
    """Applies each new config. `prepare` does the slow part of that, and `apply` the switch.

    One that `is_following` a parent process leaves it to the parent to report a success.
    """

    def __init__(
        self,
        config: Served,
        poll: Callable[[], Change | None],
        run: Run,
        prepare: Callable[[Served], object],
        apply: Callable[[Served, bool], object],
        *,
        is_following: bool = False,
    ) -> None:
        self._is_following = is_following
        self._config, self._poll, self._run = config, poll, run
        self._prepare, self._apply = prepare, apply
        self._loading: tuple[Change, Future[Served]] | None = None  # Only the newest counts.
        self._one_at_a_time = threading.Lock()
        self._keys_of = config.settings  # The settings whose API keys are in effect.
        self._last_problem, self._next_try_at = str(config.undecided), 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        stopped = threading.Event()

        def watch() -> None:
            while not stopped.wait(0 if self._loading else POLL_S):
                try:
                    self._step()
                except Exception as error:
                    # A load that shutdown has cut off fails, and the config is not to blame.
                    if not stopped.is_set():
                        _report_failure(error)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def _step(self) -> None:
        config = self._config
        if change := self._poll():
            self._start(change)
        elif config.undecided and not self._loading and monotonic() > self._next_try_at:
            ask_again = partial(Served.load, config.given, run=self._run)
            self._start(Change(config.settings, ask_again, is_reload=False))
        if not self._loading:
            return
        change, result = self._loading
        if wait([result], POLL_S).done:
            self._loading = None
            self._finish(change, result)
        else:
            with suppress(SetupError):  # The load will report the same problem.
                self._use_keys_of(change.settings)

    def _start(self, change: Change) -> None:
        result, before = Future[Served](), self._config
        self._loading = loading = change, result

        def load() -> None:
            with self._one_at_a_time:
                if self._loading is not loading:  # A newer change has come meanwhile.
                    return
                try:
                    new = change.load(before)
                    if change.is_reload or not new.undecided:
                        self._prepare(new)
                    result.set_result(new)
                except Exception as error:
                    result.set_exception(error)

        threading.Thread(target=load, daemon=True).start()

    def _finish(self, change: Change, result: Future[Served]) -> None:
        problem = result.exception()
        is_asking_triton = not change.is_reload and self._config.undecided
        if problem:
            self._use_keys_of(self._config.settings)
            if not (is_asking_triton and isinstance(problem, SetupError)):
                raise problem
            self._next_try_at = monotonic() + RETRY_AFTER_ERROR_S
        elif not (is_asking_triton and (problem := result.result().undecided)):
            self._apply(new := result.result(), change.is_reload)
            self._config, self._keys_of = new, new.settings
            if change.is_reload and not self._is_following:
                metrics.note_reload(has_failed=False)
        if problem and str(problem) != self._last_problem:
            self._last_problem = str(problem)
            log.warning("%s", problem)

    def _use_keys_of(self, settings: Settings) -> None:
        before, self._keys_of = self._keys_of, settings
        if (before.keys, before.api_key) != (settings.keys, settings.api_key):
            # Reserves stay as they are, since new ones may fit only the new config's max_streams.
            reserved = {key.name: key.reserved_streams for key in self._config.settings.keys}
            keys = [
                key.model_copy(update={"reserved_streams": reserved.get(key.name, 0)})
                for key in settings.keys
            ]
            early = settings.model_copy(update={"keys": keys})
            self._apply(self._config.with_keys_of(early), False)


def _report_failure(error: Exception) -> None:
    if isinstance(error, SetupError):
        log.error("%s %s", NOT_RELOADED, error)
    else:
        log.error(NOT_RELOADED, exc_info=error)
    metrics.note_reload(has_failed=True)


def keep_fixed_settings(current: Settings, new: Settings) -> Settings:
    """The reloaded settings, except that those which need a restart keep their current values."""
    names = ServerSettings.model_fields.keys() - RELOADABLE
    if new.response_store == "off":  # Only turning storing on, or moving it, needs a restart.
        names.remove("response_store")
    fixed = {name: getattr(current, name) for name in names}
    for name in sorted(fixed):
        if getattr(new, name) != fixed[name]:
            log.warning("The new value of %s needs a restart.", name)
    return new.model_copy(update=fixed)
