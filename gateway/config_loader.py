"""Loading settings: a flag overrides an environment variable, which overrides the config file.

A bad value is reported in one sentence that says where the value came from.
"""

import tomllib
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from gateway.errors import SetupError
from gateway.settings import BackendSettings, CommandSettings, ModelSettings, ServerSettings

S = TypeVar("S", bound=CommandSettings)
Given = dict[str, tuple[str, Any]]  # For each setting: where its value came from, and the value.

PER_MODEL = BackendSettings.model_fields | ModelSettings.model_fields


def flag(name: str) -> str:
    return f"--{name.removeprefix('as_').replace('_', '-')}"


def variable(settings_type: type[CommandSettings], name: str) -> str:
    return f"{settings_type.model_config['env_prefix']}{name.upper()}"


def nearest(name: str, known: Collection[str]) -> str:
    return get_close_matches(name, known, n=1, cutoff=0)[0]


def load(settings_type: type[S], flags: dict[str, Any]) -> list[S]:
    """One settings object for each `[[models]]` table, or just one if there are no such tables."""
    variables = EnvSettingsSource(settings_type)()
    if str(variables.get("port")).startswith("tcp://"):
        # Kubernetes sets GATEWAY_PORT=tcp://… for any Service named "gateway".
        del variables["port"]
    given: Given = {name: (variable(settings_type, name), v) for name, v in variables.items()}
    given |= {name: (flag(name), value) for name, value in flags.items()}
    models = _read_config(Path(given["config"][1])) if "config" in given else [{}]
    for number, model in enumerate(models, 1):
        if len(models) > 1 and "tokenizer" not in model | given:
            raise SetupError(f"Model {number} of {given['config'][1]} has no tokenizer.")
    return [_validated(settings_type, model | given) for model in models]


def _read_config(file: Path) -> list[Given]:
    try:
        top = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {file} as TOML: {error}.") from error
    tables = top.pop("models", None) or [{}]
    if isinstance(top.get("model"), list | dict) or not (
        isinstance(tables, list) and all(isinstance(table, dict) for table in tables)
    ):
        raise SetupError(f"In {file}, write each model as a [[models]] table.")
    shared = _keys(top, [*PER_MODEL, *ServerSettings.model_fields, "models"], file, str(file))
    return [
        shared | _keys(table, PER_MODEL, file, f"model {number} of {file}")
        for number, table in enumerate(tables, 1)
    ]


def _keys(table: dict[str, Any], known: Collection[str], file: Path, where: str) -> Given:
    given: Given = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in known:
            if name in ServerSettings.model_fields:
                raise SetupError(
                    f"{key} in {where} applies to all models: put it above [[models]]."
                )
            raise SetupError(
                f"{key} in {where} is not a setting; the nearest is {nearest(name, known)}."
            )
        given[name] = (f"{key} in {where}", _resolve_path(file, name, value))
    return given


def _resolve_path(file: Path, name: str, value: Any) -> Any:
    """Resolve a relative path in the config file against that file's own folder."""
    if not isinstance(value, str) or name not in PER_MODEL:
        return value
    path = file.parent / Path(value).expanduser()
    is_path = PER_MODEL[name].annotation == Path | None or (name == "tokenizer" and path.is_dir())
    return str(path) if is_path else value


def _validated(settings_type: type[S], given: Given) -> S:
    try:
        return settings_type(**{name: value for name, (_, value) in given.items()})
    except ValidationError as errors:
        error = errors.errors()[0]
        name = str(error["loc"][0])
        if error["type"] == "missing":
            about = settings_type.model_fields[name].description
            raise SetupError(
                f"Give {flag(name)} or {variable(settings_type, name)}: {about}."
            ) from None
        problem = error["msg"].removeprefix("Value error, ")
        if error["type"] != "value_error":
            shown = "" if name == "api_key" else f", not {error['input']!r}"
            problem = f"{problem[0].lower()}{problem[1:]}{shown}"
        raise SetupError(f"{given[name][0]}: {problem}.") from None
