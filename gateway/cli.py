"""The `triton-gateway` command line. Its flags are generated from the classes in `settings`."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, get_origin

from pydantic.fields import FieldInfo

from gateway import __version__, commands, logs
from gateway.chat.families import REASONING_PARSERS, TOOL_PARSERS
from gateway.config import loader
from gateway.config.settings import (
    ONLY_IN_FILE,
    CheckSettings,
    CommandSettings,
    CpuTritonSettings,
    DemoSettings,
    InitSettings,
    Settings,
)
from gateway.errors import SetupError
from gateway.signals import exit_on_signals

COMMANDS: dict[str, tuple[type[CommandSettings], Callable[..., None]]] = {
    "serve": (Settings, commands.serve),
    "init": (InitSettings, commands.init),
    "check": (CheckSettings, commands.check),
    "cpu-triton": (CpuTritonSettings, commands.cpu_triton),
    "demo": (DemoSettings, commands.demo),
}
ACTIONS: dict[Any, Any] = {bool: argparse.BooleanOptionalAction, list: "append"}
CHOICES = {
    "tool_parser": ["auto", *TOOL_PARSERS],
    "reasoning_parser": ["auto", "none", *REASONING_PARSERS],
}


def main() -> None:
    parsed, unknown = _parser().parse_known_args()
    flags = vars(parsed)
    name = flags.pop("command")
    settings_type, command = COMMANDS[name]
    exit_on_signals(status=1 if name == "check" else 0)
    try:
        if unknown:
            raise _unknown_argument(name, unknown[0])
        settings = (load := partial(loader.load, settings_type, flags, choices=CHOICES))()
        logs.configure(getattr(settings[0], "log_format", "text"))
        if command is commands.serve:
            command = partial(command, parse=load)
        command(*settings)
    except SetupError as error:
        sys.exit(f"triton-gateway: {error}")


def _unknown_argument(command: str, argument: str) -> SetupError:
    if not argument.startswith("-"):  # A stray argument is not printed: it could be an API key.
        return SetupError("A value has no flag before it. For several values, repeat the flag.")
    flag, (settings_type, _) = argument.partition("=")[0], COMMANDS[command]
    nearest = loader.nearest(flag, [loader.flag(name) for name in _flag_fields(settings_type)])
    return SetupError(f"{command} has no flag {flag}; the nearest is {nearest}.")


def _flag_fields(settings_type: type[CommandSettings]) -> dict[str, FieldInfo]:
    return {k: field for k, field in settings_type.model_fields.items() if k not in ONLY_IN_FILE}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="triton-gateway", description="A gateway for language models on NVIDIA Triton."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (settings_type, command) in COMMANDS.items():
        example = loader.variable(settings_type, "some_flag")
        subparser = subparsers.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            epilog=f"Each flag can also be set as an environment variable: --some-flag is "
            f"{example}.",
            argument_default=argparse.SUPPRESS,
            # Refuse abbreviated flags, which break when a release adds a flag with the same prefix.
            allow_abbrev=False,
        )
        for field_name, field in _flag_fields(settings_type).items():
            if field.is_required():
                subparser.add_argument(field_name, metavar="DIR", help=field.description)
                continue
            kind = get_origin(field.annotation) or field.annotation
            default = "".join(field.default) if kind is list else field.default
            note = f" (default: {default})" if default else ""
            if field_name in CHOICES:
                note = f" (one of {', '.join(CHOICES[field_name])}){note}"
            subparser.add_argument(
                loader.flag(field_name),
                dest=field_name,
                action=ACTIONS.get(kind, "store"),
                help=f"{field.description}{note}",
            )
    return parser
