"""Loading settings: a flag overrides an environment variable, which overrides the config file.

A bad value is reported in one sentence that says where the value came from.
"""

import tomllib
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource

from gateway.config.settings import (
    ONLY_IN_FILE,
    BackendSettings,
    CommandSettings,
    KeySettings,
    ModelSettings,
    ServerSettings,
    Settings,
)
from gateway.config.value_types import names_a_store
from gateway.errors import SetupError

S = TypeVar("S", bound=CommandSettings)
M = TypeVar("M", bound=BaseModel)
Given = dict[str, tuple[str, Any]]  # For each setting: where its value came from, and the value.

PER_MODEL = BackendSettings.model_fields | ModelSettings.model_fields
# The settings that hold secrets, whose values an error message must never show.
SECRETS = {"api_key", "limits_store", "response_store", "key", "key_sha256"}


def flag(name: str) -> str:
    return f"--{name.removeprefix('as_').replace('_', '-')}"


def variable(settings_type: type[CommandSettings], name: str) -> str:
    return f"{settings_type.model_config['env_prefix']}{name.upper()}"


def nearest(name: str, known: Collection[str]) -> str:
    return get_close_matches(name, known, n=1, cutoff=0)[0]


def load(
    settings_type: type[S],
    flags: dict[str, Any],
    config: bytes | None = None,
    choices: Mapping[str, Sequence[str]] = {},
) -> list[S]:
    """Load one settings object per `[[models]]` table of the config file, or one if it has none.

    `config` is the content of the config file, if that has been read already. `choices` has the
    allowed values of the settings that name a part of the gateway, such as a tool parser.
    """
    env = EnvSettingsSource(settings_type)()
    if str(env.get("port")).startswith("tcp://"):
        # Kubernetes sets GATEWAY_PORT=tcp://… for any Service named "gateway".
        del env["port"]
    given = {k: (variable(settings_type, k), v) for k, v in env.items() if k not in ONLY_IN_FILE}
    given = _overridden(given, {name: (flag(name), value) for name, value in flags.items()})
    models = _read_config(Path(given["config"][1]), config) if "config" in given else [{}]
    for number, model in enumerate(models, 1):
        if len(models) > 1 and (model | given).keys().isdisjoint({"tokenizer", "model"}):
            raise SetupError(f"Model {number} of {given['config'][1]} has no tokenizer or model.")
    return [_validated(settings_type, _overridden(model, given), choices) for model in models]


def _overridden(lower: Given, higher: Given) -> Given:
    """Merge the settings of two sources, such as the config file and the environment.

    `higher` wins, except that it cannot undo `response_store = "off"`: the Helm chart sets
    GATEWAY_RESPONSE_STORE without seeing the operator's config file. An invalid `response_store`
    is kept too, so that it is refused: it may be a misspelt `off`.
    """
    if (store := lower.get("response_store")) and not names_a_store(store[1]):
        return lower | higher | {"response_store": store}
    return lower | higher


def _read_config(file: Path, content: bytes | None) -> list[Given]:
    try:
        top = tomllib.loads((file.read_bytes() if content is None else content).decode("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {file} as TOML: {error}.") from error
    models, keys = top.pop("models", None) or [{}], top.pop("keys", [])
    if isinstance(top.get("model"), list | dict) or not _are_tables(models):
        raise SetupError(f"In {file}, write each model as a [[models]] table.")
    if not _are_tables(keys):
        raise SetupError(f"In {file}, write each key as a [[keys]] table.")
    known = [*PER_MODEL, *ServerSettings.model_fields, "models", "keys"]
    shared = _entries(top, known, file, str(file))
    api_keys = [_api_key(table, file, number) for number, table in enumerate(keys, 1)]
    shared["keys"] = str(file), api_keys
    return [shared | _model(table, file, number) for number, table in enumerate(models, 1)]


def _are_tables(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(table, dict) for table in value)


def _model(table: dict[str, Any], file: Path, number: int) -> Given:
    given = _entries(table, [*PER_MODEL, "max_streams"], file, f"model {number} of {file}")
    if "max_streams" in given:
        given["max_model_streams"] = given.pop("max_streams")
    return given


def _api_key(table: dict[str, Any], file: Path, number: int) -> KeySettings:
    where = f"key {number} of {file}"
    for name in table:
        if name.replace("-", "_") not in KeySettings.model_fields:
            fields = ", ".join(KeySettings.model_fields)
            raise SetupError(f"{name} in {where} is unknown; a key takes {fields}.")
    if "name" not in table:
        raise SetupError(f"Give {where} a name.")
    given = _entries(table, KeySettings.model_fields, file, where)
    return _validated(KeySettings, given, {}, where)


def _entries(table: dict[str, Any], known: Collection[str], file: Path, where: str) -> Given:
    given: Given = {}
    for key, value in table.items():
        name, source = key.replace("-", "_"), f"{key} in {where}"
        if name in known:
            given[name] = source, _resolve_path(file, name, value)
        elif name in ServerSettings.model_fields:
            raise SetupError(f"{source} applies to all models: put it above [[models]].")
        else:
            raise SetupError(f"{source} is not a setting; the nearest is {nearest(name, known)}.")
    return given


def _resolve_path(file: Path, name: str, value: Any) -> Any:
    """Resolve a relative path in the config file against that file's own folder."""
    if name == "lora":
        return _resolve_lora(file, value)
    if not isinstance(value, str) or name not in Settings.model_fields:
        return value
    path = file.parent / Path(value).expanduser()
    is_path = Settings.model_fields[name].annotation == Path | None
    return str(path) if is_path or (name == "tokenizer" and path.is_dir()) else value


def _resolve_lora(file: Path, value: Any) -> Any:
    """Resolve LoRA folders against the config file's folder, if they exist there.

    Any other path is kept as written, because it may be on Triton's disk.
    """
    try:
        adapters = ModelSettings(lora=value).lora
    except ValidationError:
        return value  # An invalid `lora` setting is reported later, by `_validated`.
    return [
        (name, str(path) if folder and (path := file.parent / folder).is_dir() else folder)
        for name, folder in adapters
    ]


def _validated(
    settings_type: type[M], given: Given, choices: Mapping[str, Sequence[str]], where: str = ""
) -> M:
    for name in given.keys() & choices.keys():
        source, value = given[name]
        if value not in choices[name]:
            raise SetupError(f"{source}: {value!r} is not one of {', '.join(choices[name])}.")
    try:
        return settings_type(**{name: value for name, (_, value) in given.items()})
    except ValidationError as errors:
        error = errors.errors()[0]
        source = given[str(error["loc"][0])][0] if error["loc"] else where
        raise SetupError(f"{source}: {_problem(error)}.") from None


def _problem(error: ErrorDetails) -> str:
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "value_error":
        return problem
    problem = problem.partition(" after validation")[0]
    is_shown = error["loc"][0] not in SECRETS and error["input"] != []
    return problem[0].lower() + problem[1:] + (f", not {error['input']!r}" if is_shown else "")
