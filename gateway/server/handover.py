"""How the parent process hands its last good config to its workers, with copies of its files.

A worker loads its models from those copies, and asks Triton for no setting. So one that is started
later serves just what the others do, whatever has happened on disk since.
"""

import hashlib
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gateway.config.settings import Settings
from gateway.keys.keyring import Keyring
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.model.source import ModelSource
from gateway.server.reload import Change
from gateway.server.served import Served
from gateway.tokenizer.files import CONVERTIBLE_FILES, TOKENIZER_FILES

STATE_FILE, STORE_SOCKET = "config.pickle", "store"


class HandedConfig(NamedTuple):
    """A config as workers get it. `reloads` counts those that the operator has asked for."""

    settings: Settings
    sources: list[ModelSource]
    reloads: int

    def load(self, before: Served | None = None) -> Served:
        models = ModelRegistry.load(self.sources, list(before.models) if before else [])
        return Served(self.settings, models, Keyring(self.settings, models))


class Handover:
    """Writes the parent process's config, and copies of its files, for the workers to read.

    `folder` must be private, since the config has the API keys' secrets.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._reloads = folder, 0
        self._sources: WeakKeyDictionary[Model, ModelSource] = WeakKeyDictionary()
        # The copy of each served tokenizer's folder, by its source. A reload reuses a tokenizer
        # that is being served, so it must reuse the copy: nothing has checked the folder since.
        self._tokenizer_copies: dict[str, Path | None] = {}

    def copy_files(self, config: Served) -> None:
        """Copy the files of the models that have just been loaded."""
        for model in config.models.base_models:
            if model not in self._sources:
                self._sources[model] = self._source_of(model)

    def publish(self, config: Served, is_reload: bool) -> None:
        self._reloads += is_reload
        sources = []
        for model in config.models.base_models:
            # A reload keeps a model whose max_streams alone has changed.
            limit = {"max_model_streams": config.models.max_streams.get(model.base_name)}
            source = self._sources[model]
            sources.append(source._replace(settings=source.settings.model_copy(update=limit)))
        self._tokenizer_copies = {
            model.tokenizer_source: self._sources[model].tokenizer_copy
            for model in config.models.base_models
        }
        draft = self._folder / "draft"
        draft.write_bytes(pickle.dumps(HandedConfig(config.settings, sources, self._reloads)))
        draft.replace(self._folder / STATE_FILE)

    def _source_of(self, model: Model) -> ModelSource:
        changes: dict[str, object] = {"served_name": model.names, "config": None}
        for name, path in model.settings:
            if isinstance(path, Path) and name not in changes:
                file = path / "config.json" if path.is_dir() else path  # An engine's folder.
                changes[name] = self._copied(file.parent, [file]) / file.name
        if not (tokenizer_copy := self._tokenizer_copies.get(model.tokenizer_source)):
            folder, patterns = model.tokenizer.folder, TOKENIZER_FILES + CONVERTIBLE_FILES
            files = {file for each in patterns for file in folder.glob(each) if file.is_file()}
            tokenizer_copy = self._copied(folder, sorted(files))
        return ModelSource(
            model.settings.model_copy(update=changes),
            tokenizer_copy,
            [adapted.adapter for adapted in model.adapted if adapted.adapter],
        )

    def _copied(self, folder: Path, files: Sequence[Path]) -> Path:
        """A folder with copies of these files, named by their content so that it never changes."""
        contents = {file.relative_to(folder): file.read_bytes() for file in files}
        digests = [(name, hashlib.sha256(data).digest()) for name, data in contents.items()]
        copy = self._folder / hashlib.sha256(repr(digests).encode()).hexdigest()[:24]
        for name, data in contents.items():
            if not (copy / name).exists():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (draft := self._folder / "file-draft").write_bytes(data)
                draft.replace(copy / name)
        return copy


class FromParent:
    """Reads, in a worker, each config that its parent's `Handover` writes."""

    def __init__(self, folder: Path) -> None:
        self._file, self.store_socket = folder / STATE_FILE, folder / STORE_SOCKET
        self._content = self._file.read_bytes()
        self.state: HandedConfig = pickle.loads(self._content)

    def poll(self) -> Change | None:
        before, self._content = self._content, self._file.read_bytes()
        if self._content == before:
            return None
        reloads, self.state = self.state.reloads, pickle.loads(self._content)
        return Change(self.state.settings, self.state.load, self.state.reloads > reloads)
