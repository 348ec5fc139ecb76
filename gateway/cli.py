"""The `triton-gateway` command line. Its flags are made from the settings."""

import argparse
import signal
import sys
from collections.abc import Callable
from typing import Any, get_origin

from gateway import __version__, commands, config_loader, logs
from gateway.errors import SetupError
from gateway.settings import (
    CheckSettings,
    CommandSettings,
    CpuTritonSettings,
    DemoSettings,
    Settings,
)

COMMANDS: dict[str, tuple[type[CommandSettings], Callable[..., None]]] = {
    "serve": (Settings, commands.serve),
    "check": (CheckSettings, commands.check),
    "cpu-triton": (CpuTritonSettings, commands.cpu_triton),
    "demo": (DemoSettings, commands.demo),
}
ACTIONS: dict[Any, Any] = {bool: argparse.BooleanOptionalAction, list: "append"}


def main() -> None:
    parsed, unknown = _parser().parse_known_args()
    flags = vars(parsed)
    name = flags.pop("command")
    settings_type, command = COMMANDS[name]
    _exit_on_signals(status=1 if name == "check" else 0)
    try:
        # A stray value is never repeated, since it could be a key.
        if unknown and not unknown[0].startswith("-"):
            raise SetupError("A value has no flag before it. For several values, repeat the flag.")
        if unknown:
            stray, known = (
                unknown[0].partition("=")[0],
                map(config_loader.flag, settings_type.model_fields),
            )
            raise SetupError(
                f"{name} has no flag {stray}; the nearest is {config_loader.nearest(stray, [*known])}."
            )
        settings = config_loader.load(settings_type, flags)
        logs.configure(getattr(settings[0], "log_format", "text"))
        command(*settings)
    except SetupError as error:
        sys.exit(f"triton-gateway: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="triton-gateway", description="A gateway for language models on NVIDIA Triton."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (settings_type, command) in COMMANDS.items():
        example = config_loader.variable(settings_type, "a_b")
        subparser = subparsers.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            epilog=f"Flags are also variables: --a-b is {example}.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,  # An abbreviation would break when a later flag shares it.
        )
        for field_name, field in settings_type.model_fields.items():
            kind = get_origin(field.annotation) or field.annotation
            default = "".join(field.default) if kind is list else field.default
            note = (
                " (required)" if field.is_required() else f" (default: {default})" * bool(default)
            )
            subparser.add_argument(
                config_loader.flag(field_name),
                dest=field_name,
                action=ACTIONS.get(kind, "store"),
                help=f"{field.description}{note}",
            )
    return parser


def _exit_on_signals(status: int) -> None:
    """By an exception, so that what was started is cleaned up on the way out."""
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda *_: sys.exit(status))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
