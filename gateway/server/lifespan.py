"""A worker's start-up and shutdown, and the background work that runs between them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from typing import Any

from gateway.api.common.app_context import AppContext
from gateway.config.file import ConfigFile
from gateway.model.running import RunningModels
from gateway.observability import tracing
from gateway.server import log_queue
from gateway.server.announcement import announce, announce_when_ready
from gateway.server.connections import CONNECTIONS, Connections, allow_connections
from gateway.server.handover import FromParent
from gateway.server.reload import Reloader, changes_to, keep_fixed_settings
from gateway.server.served import Served
from gateway.server.shutdown import drain_on_signal

log = logging.getLogger(__name__)


@asynccontextmanager
async def lifespan(
    context: AppContext, config: Served, origin: ConfigFile | FromParent | None
) -> AsyncIterator[dict[str, Any]]:
    """Keep the models connected, and apply each reload. Yields the state that connections share."""
    loop, running = asyncio.get_running_loop(), RunningModels()
    connections = Connections(allow_connections(context.settings))

    async def apply(new: Served, is_reload: bool) -> None:
        settings = keep_fixed_settings(context.settings, new.settings)
        before = context.all_models
        added = [model for model in new.models.base_models if model not in set(before)]
        context.configure(settings, new.models, new.keyring)
        if new.models is not before:  # Otherwise only the keys have changed, ahead of the models.
            running.keep_only(new.models.base_models, context.open_requests)
        connections.limit = allow_connections(settings)
        for model in added:
            announce(model, next(iter(model.fleet.dialects), None))
        if is_reload:
            served = {"models": [m.names[0] for m in new.models], "keys": new.keyring.names}
            log.info("Reloaded the config.", extra={"fields": served})

    def run_on_loop(coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Run the reload thread's coroutine on this loop, since gRPC cannot serve a second loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    drain_on_signal(context.admission, context.settings.shutdown_grace)
    async with AsyncExitStack() as stack:
        stack.callback(log_queue.flush)
        stack.enter_context(tracing.exporting())
        stack.enter_context(closing(context.grammar_checker))
        await stack.enter_async_context(aclosing(running))
        await stack.enter_async_context(context.stores.running())
        await running.start(context.all_models.base_models)
        for model in context.all_models.base_models:
            if not model.fleet.dialects:
                stack.callback(asyncio.create_task(announce_when_ready(model)).cancel)
        reloader = Reloader(
            config,
            origin.poll if isinstance(origin, FromParent) else changes_to(origin, run_on_loop),
            run_on_loop,
            prepare=lambda new: run_on_loop(running.start(new.models.base_models)),
            apply=lambda new, is_reload: run_on_loop(apply(new, is_reload)),
            is_following=isinstance(origin, FromParent),
        )
        stack.enter_context(reloader.running())
        yield {CONNECTIONS: connections}
