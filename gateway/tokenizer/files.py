"""A model's files, from a local folder or the Hugging Face Hub."""

import base64
import hashlib
import json
import re
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from gateway.errors import SetupError, first_line

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
TEMPLATE_VARIANTS = "additional_chat_templates"
TOKENIZER_FILES = [
    "tokenizer*",
    "chat_template.*",
    f"{TEMPLATE_VARIANTS}/*.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "spiece.model",
]
# The files of older tokenizer formats, which transformers can convert to a tokenizer.json.
CONVERTIBLE_FILES = ["*.model", "vocab.*"]
# The demo model's Hub revision is pinned, because the docs and tests show its exact output.
PINNED_REVISIONS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac"
}


def model_folder(name_or_dir: str, files: list[str], *, progress: bool = False) -> Path:
    """A model's local folder. For a Hugging Face name, `files` are downloaded to the cache."""
    folder = Path(name_or_dir).expanduser()
    if folder.is_dir():
        return folder.absolute()
    if folder.is_file():
        raise SetupError(f"{name_or_dir!r} is a file; give the folder that holds it.")
    if not HUB_NAME.fullmatch(name_or_dir):
        raise SetupError(f"There is no folder {name_or_dir!r}.")

    # huggingface_hub is imported late, because that is slow and a local folder does not need it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # Exclude subfolders from the download, since `*` in a Hub file pattern also matches a slash.
    folders = [pattern.partition("*")[0] + "*/*" for pattern in files if "/" not in pattern]
    try:
        with nullcontext() if progress else disable_progress_bars():
            return Path(
                snapshot_download(
                    name_or_dir,
                    revision=PINNED_REVISIONS.get(name_or_dir),
                    allow_patterns=files,
                    ignore_patterns=folders,
                )
            )
    except Exception as error:  # huggingface_hub also raises its HTTP library's errors.
        raise SetupError(
            f"{name_or_dir!r} is not a folder, and downloading it from Hugging Face failed "
            f"({first_line(error)}): check the name, and set HF_TOKEN if the model is gated."
        ) from error


def save_to_cache(files: dict[str, str]) -> Path:
    """Save a tokenizer's files, which Triton's model has sent in base64, and return their folder.

    The folder is in the Hugging Face cache and named by its content, so workers can share it.
    """
    from huggingface_hub import cached_assets_path

    digest = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:24]
    try:
        folder = cached_assets_path("triton-gateway", "tokenizers", "by-content") / digest
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            for name, content in files.items():
                if not (file := draft / name).resolve().is_relative_to(draft.resolve()):
                    raise SetupError(f"Triton's model sent a file with the name {name!r}.")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(base64.b64decode(content))
            with suppress(OSError):  # Another process has saved the same files.
                draft.rename(folder)
    except OSError as error:
        raise SetupError(
            f"Cannot save the tokenizer that Triton's model sent ({error}): set HF_HOME to a "
            "folder that the gateway may write to, or give --tokenizer."
        ) from error
    return folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {path} as JSON: {first_line(error)}.") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return content


def read_json_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def tokenizer_config(folder: Path) -> dict[str, Any]:
    """The tokenizer's config, with `bos_token` and the like as strings even if saved as objects."""
    config = read_json_if_present(folder / "special_tokens_map.json")
    config |= read_json_if_present(folder / "tokenizer_config.json")
    return {
        name: value.get("content") if name.endswith("_token") and isinstance(value, dict) else value
        for name, value in config.items()
        if value is not None
    }


def chat_templates(folder: Path, override: Path | None) -> dict[str, str]:
    """The Jinja text of a model's chat templates by name, or of the `override` file instead."""
    if override:
        return {"default": _read_template(override)}
    files = {file.stem: file for file in folder.glob(f"{TEMPLATE_VARIANTS}/*.jinja")}
    variants = {name: _read_template(file) for name, file in files.items()}
    if (own := folder / "chat_template.jinja").exists():
        return variants | {"default": _read_template(own)}
    # A vision model's own template is in chat_template.json, and its tokenizer's may lack images.
    config = tokenizer_config(folder) | read_json_if_present(folder / "chat_template.json")
    source = config.get("chat_template")
    if isinstance(source, list):
        return {variant["name"]: variant["template"] for variant in source} | variants
    return ({"default": source} if source and str(source).strip() else {}) | variants


def _read_template(file: Path) -> str:
    try:
        source = file.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read the chat template {file}: {first_line(error)}.") from error
    if not source.strip():
        raise SetupError(
            f"The chat template {file} is empty: delete it, or give another with --chat-template."
        )
    return source


def section(config: dict[str, Any], key: str) -> dict[str, Any]:
    """The object under `key` in a JSON config, or an empty dict if the value is not an object."""
    return found if isinstance(found := config.get(key), dict) else {}


def count(config: dict[str, Any], key: str) -> int | None:
    """A positive number in a JSON config, or None. Tokenizers write 1e30 for "no limit"."""
    return value if isinstance(value := config.get(key), int) and 0 < value < 2**31 else None
