"""What a model is loaded from: its settings, and the files that they name."""

from pathlib import Path
from typing import Any, NamedTuple

from gateway.config.settings import ONLY_IN_FILE, ServerSettings, Settings
from gateway.lora import weights
from gateway.request import Adapter


class ModelSource(NamedTuple):
    """A model's settings. The other fields are for a worker, whose parent has read the files."""

    settings: Settings
    tokenizer_copy: Path | None = None
    adapters: list[Adapter] | None = None

    @property
    def tokenizer(self) -> str:
        return str(self.tokenizer_copy or self.settings.tokenizer)

    def fingerprint(self) -> dict[str, Any]:
        """The model's own settings and their files' modification times, which a reload compares."""
        settings = self.settings
        own = settings.model_dump(exclude={*ServerSettings.model_fields, "config", *ONLY_IN_FILE})
        files = [value for value in own.values() if isinstance(value, Path)]
        folders = [Path(lora.folder).expanduser() for lora in settings.lora if lora.folder]
        files += [folder / name for folder in folders for name in weights.FILES]
        changed = [file.stat().st_mtime_ns for file in files if file.is_file()]
        return own | {"changed": changed, "read": (self.tokenizer_copy, self.adapters)}
