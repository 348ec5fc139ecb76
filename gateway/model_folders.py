"""The Triton models that come with the gateway, and `triton-gateway init`, which installs one."""

import json
import re
import shutil
from pathlib import Path

from gateway.config.settings import InitSettings
from gateway.errors import SetupError
from gateway.tokenizer.files import read_json

VLLM_MODEL = "vllm_tokens"
ADAPTERS_FILE = "multi_lora.json"


def shipped_model(name: str) -> Path:
    """The folder of a model. It is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    folders = (root / "model_repository" / name for root in (package, package.parent))
    return next(folder for folder in folders if folder.is_dir())


def write_vllm_model(settings: InitSettings) -> Path:
    """Write the vLLM model into a model repository, and return the model's folder."""
    folder = settings.repository.expanduser() / settings.name
    if not re.fullmatch(r"\w[\w.-]*", settings.name):
        raise SetupError("--name becomes a folder's name: use only letters, digits, _, . and -.")
    if folder.exists() and not settings.force:
        raise SetupError(
            f"{folder} exists: give another --name, or --force. With no other flag, --force keeps "
            "its model.json; with --hf-model or --model-json, it replaces that too."
        )
    options = _option_files(settings)
    if not (options or (folder / "1" / "model.json").is_file()):
        raise SetupError("Give the model, with --hf-model NAME or --model-json FILE.")
    try:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(shipped_model(VLLM_MODEL), folder, ignore=ignore, dirs_exist_ok=True)
        for name, content in options.items():
            (folder / "1" / name).write_text(json.dumps(content, indent=2) + "\n")
    except OSError as error:
        raise SetupError(f"Cannot write {folder}: {error}.") from error
    return folder


def folders_named_in(model: Path) -> list[str]:
    """The folders on this machine that a written model's options name, which Triton must read."""
    options = (read_json(file) for file in sorted(model.glob("1/*.json")))
    named = (value for each in options for value in each.values() if isinstance(value, str))
    return [path for path in dict.fromkeys(named) if path.startswith("/") and Path(path).is_dir()]


def _option_files(settings: InitSettings) -> dict[str, object]:
    """The content of model.json, and of multi_lora.json if the model has adapters, by file name."""
    if settings.hf_model and settings.model_json:
        raise SetupError("Give either --hf-model or --model-json, and not both.")
    if name := settings.hf_model:
        # Triton has another working directory, so a folder's path must be absolute.
        folder = Path(name).expanduser()
        if name.startswith((".", "~")) and not folder.is_dir():
            raise SetupError(f"--hf-model names the folder {name}, which does not exist.")
        return {"model.json": {"model": str(folder.absolute()) if folder.is_dir() else name}}
    if not (file := settings.model_json):
        return {}
    if not isinstance((options := read_json(file.expanduser())).get("model"), str):
        raise SetupError(f'{file} has no "model", which names the model for vLLM.')
    if str(options.get("enable_lora")).lower() != "true":
        return {"model.json": options}
    if not (adapters := file.expanduser().with_name(ADAPTERS_FILE)).exists():
        raise SetupError(f"{file} sets enable_lora, so {adapters} must list the adapters.")
    return {"model.json": options, ADAPTERS_FILE: read_json(adapters)}
