"""The `triton-gateway` command line. Its flags are made from the settings."""

import argparse
import signal
import sys
from collections.abc import Callable
from difflib import get_close_matches
from types import FrameType
from typing import Any, NoReturn, get_origin

from pydantic import ValidationError
from pydantic_settings import BaseSettings

from gateway import __version__, commands, logs
from gateway.errors import SetupError
from gateway.settings import CpuTritonSettings, DemoSettings, Settings

COMMANDS: dict[str, tuple[type[BaseSettings], Callable[[Any], None]]] = {
    "serve": (Settings, commands.serve),
    "cpu-triton": (CpuTritonSettings, commands.cpu_triton),
    "demo": (DemoSettings, commands.demo),
}
ACTIONS: dict[Any, Any] = {bool: argparse.BooleanOptionalAction}


def main() -> None:
    parsed, unknown = _parser().parse_known_args()
    flags = vars(parsed)
    settings_type, command = COMMANDS[flags.pop("command")]
    if unknown:
        known = list(map(_flag, settings_type.model_fields))
        [nearest] = get_close_matches(unknown[0].partition("=")[0], known, n=1, cutoff=0)
        sys.exit(
            f"triton-gateway: {unknown[0]} is no flag of this command; the nearest is {nearest}."
        )
    logs.configure()
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, _exit)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        command(_settings(settings_type, flags))
    except SetupError as error:
        sys.exit(f"triton-gateway: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="triton-gateway", description="A gateway for language models on NVIDIA Triton."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (settings_type, command) in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            epilog=f"Each flag is also a variable, such as {_variable(settings_type, 'port')}.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,  # An abbreviation would break when a later flag shares it.
        )
        for field_name, field in settings_type.model_fields.items():
            repeats = get_origin(field.annotation) is list
            default = "".join(field.default) if repeats else field.default
            note = (
                " (required)" if field.is_required() else f" (default: {default})" * bool(default)
            )
            subparser.add_argument(
                _flag(field_name),
                action="append" if repeats else ACTIONS.get(field.annotation, "store"),
                help=f"{field.description}{note}",
            )
    return parser


def _settings(settings_type: type[BaseSettings], flags: dict[str, Any]) -> BaseSettings:
    try:
        return settings_type(**flags)
    except ValidationError as errors:
        error = errors.errors()[0]
        name = str(error["loc"][0])
        flag, variable = _flag(name), _variable(settings_type, name)
        if error["type"] == "missing":
            about = settings_type.model_fields[name].description
            raise SetupError(f"Give {flag} or {variable}: {about}.") from errors
        problem = error["msg"].removeprefix("Value error, ")
        if error["type"] != "value_error":
            problem = f"{problem[0].lower()}{problem[1:]}, not {error['input']!r}"
        raise SetupError(f"{flag if name in flags else variable}: {problem}.") from errors


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _variable(settings_type: type[BaseSettings], name: str) -> str:
    return f"{settings_type.model_config['env_prefix']}{name.upper()}"


def _exit(signum: int, frame: FrameType | None) -> NoReturn:
    """As an exception, so that what was started is cleaned up on the way out."""
    sys.exit(0)
