"""The start-up log message: the settings chosen for each model, and which features are off."""

import asyncio
import logging
import socket
from collections import defaultdict
from ipaddress import ip_address
from typing import Any

from gateway.errors import SetupError
from gateway.model.model import Model
from gateway.server.served import Served
from gateway.server.sockets import address_of
from gateway.triton.client import TritonDown, first_live_triton, run_blocking
from gateway.triton.dialects.base import Dialect
from gateway.triton.replica import PROBE_EVERY_S

log = logging.getLogger(__name__)


def announce(model: Model, dialect: Dialect | None, url: str | None = None) -> None:
    settings, chat, context = model.settings, model.chat, model.limits.max_total_tokens
    context = (dialect and dialect.facts.context_size) or context
    size = f"{context} tokens" if context else "unknown; set --max-total-tokens"
    if dialect and dialect.reports_context_size and not dialect.facts.context_size:
        size = f"the backend's own, if it tells that; otherwise {size}"
    lines = [
        f"Serving {model.names[0]}{f' at {url}' if url else ''}, from model {settings.model!r} on "
        f"Triton at {', '.join(settings.triton)}.",
        f"backend: {f'{dialect.name} ({dialect.release})' if dialect else 'not known yet'}",
        f"tokenizer: {settings.tokenizer}",
        f"context: {size}",
        f"parsers: tools {chat.tool_parser or 'none'}, reasoning {chat.reasoning_parser or 'none'}",
    ]
    if model.adapted:
        lines.append(f"adapters: {', '.join(adapted.names[0] for adapted in model.adapted)}")
    by_reason = defaultdict(list)
    for ability, reason in dialect.missing.items() if dialect else ():
        is_inherent = dialect and ability not in dialect.supports
        by_reason["this backend cannot do that" if is_inherent else reason].append(ability)
    lines += [f"off: {', '.join(abilities)}: {reason}" for reason, abilities in by_reason.items()]
    log.info("%s", "\n  ".join(lines))


def announce_start(config: Served, listener: socket.socket) -> None:
    address = address_of(listener)
    url, models = f"{config.settings.scheme}://{address}", config.models.base_models
    dialects = list(map(_dialect_at_start, models))
    for model, dialect in zip(models, dialects, strict=True):
        announce(model, dialect, url)
    if not models:
        log.info("Listening at %s, and answering 503 until Triton says what to serve.", url)
    # Warn that model discovery failed, unless a loaded model's replicas log that Triton is down.
    if config.undecided and not (models and isinstance(config.undecided, TritonDown)):
        log.warning("%s", config.undecided)
    if not (config.keyring or ip_address(listener.getsockname()[0]).is_loopback):
        log.warning("Anyone who can reach %s can use the gateway: set --api-key.", address)


def _dialect_at_start(model: Model) -> Dialect | None:
    """The model's dialect, or None if Triton is not ready. Raises on an unusable LoRA adapter."""

    async def configs() -> list[Any]:
        async with first_live_triton(model.settings) as triton:
            return await triton.configs_for(model.settings.model)

    try:
        dialect = model.fleet.dialect_for(run_blocking(configs()))
    except SetupError:  # The worker will log why the model is not ready, and wait for it.
        return None
    if problems := list(dialect.adapter_problems.values()):
        raise SetupError(problems[0])
    return dialect


async def announce_when_ready(model: Model) -> None:
    """Wait until Triton has a model ready, and then log its start-up message in full."""
    while not model.fleet.dialects:  # noqa: ASYNC110
        await asyncio.sleep(PROBE_EVERY_S)
    announce(model, model.fleet.dialects[0])
