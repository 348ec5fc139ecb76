"""Running the HTTP server under uvicorn, in one worker process or several."""

import gc
import logging
import math
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from ipaddress import ip_address

import uvicorn
from fastapi import FastAPI

from gateway import logs
from gateway.api.http.connections import Connections
from gateway.api.http.protocol import HttpProtocol
from gateway.call_batcher import CallBatcher
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.observability.metrics import SHARED_FOLDER
from gateway.server import log_queue, open_files
from gateway.server.app import create_app
from gateway.server.sockets import address_of
from gateway.server.workers import HUNG_AFTER_S, Workers, shut_down_with_parent
from gateway.settings import Settings

log = logging.getLogger(__name__)

# Extra time after the shutdown grace period, for clients to read their streams' last events.
LAST_EVENTS_S = 2
# uvloop accepts one connection per socket in each loop iteration, so a busy worker keeps new
# clients waiting. A single worker therefore listens on this many copies of the socket. With several
# workers the delay is useful, because it steers new clients to the least busy one.
ACCEPTS_PER_ITERATION = 4
# The loop gives up the GIL for each token. While a thread works on a long request, it then waits
# this long to get it back, and Python's default of 5 ms would starve the streams.
GIL_SWITCH_S = 0.0001


def serve(all_settings: Sequence[Settings], listener: socket.socket) -> None:
    """Serve until a signal ends it. `all_settings` has one entry for each model."""
    settings = all_settings[0]
    # Load the models before starting workers, so that a bad setting is reported only once.
    models = ModelRegistry([Model(model_settings) for model_settings in all_settings])
    log_queue.log_in_background()
    open_files.raise_limit(settings.max_streams)
    _announce(settings, models, listener)
    if settings.workers == 1:
        listeners = [listener, *(listener.dup() for _ in range(ACCEPTS_PER_ITERATION - 1))]
        uvicorn.Server(server_config(settings, partial(_app, settings, models))).run(listeners)
        return
    del models
    with tempfile.TemporaryDirectory(prefix="triton-gateway-metrics-") as folder:
        os.environ[SHARED_FOLDER] = folder
        Workers(server_config(settings, partial(_worker_app, all_settings)), [listener]).run()


def server_config(settings: Settings, make_app: Callable[[], FastAPI]) -> uvicorn.Config:
    protocol = partial(
        HttpProtocol,
        timeout_s=settings.client_timeout,
        writes=CallBatcher(),
        connections=Connections(open_files.connection_limit(settings.max_streams)),
    )
    return uvicorn.Config(
        make_app,
        factory=True,
        loop="gateway.server.event_loop:EventLoop",
        http=protocol,  # type: ignore[arg-type]
        workers=settings.workers,
        log_config=None,
        access_log=False,
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=math.ceil(settings.shutdown_grace) + LAST_EVENTS_S,
        timeout_worker_healthcheck=HUNG_AFTER_S,
        timeout_keep_alive=math.ceil(settings.keep_alive),
    )


def _worker_app(all_settings: Sequence[Settings]) -> FastAPI:
    logs.configure(all_settings[0].log_format)
    log_queue.log_in_background()
    shut_down_with_parent()
    return _app(all_settings[0], ModelRegistry([Model(settings) for settings in all_settings]))


def _app(settings: Settings, models: ModelRegistry) -> FastAPI:
    app = create_app(settings, models)
    # Run the cycle collector rarely. Requests are freed by reference counting, and a collection
    # pauses every stream.
    gc.freeze()
    gc.set_threshold(20_000, 5, 5)
    sys.setswitchinterval(GIL_SWITCH_S)
    return app


def _announce(settings: Settings, models: ModelRegistry, listener: socket.socket) -> None:
    for model in models:
        log.info(
            "Serving %s at http://%s, from model %r on Triton at %s.",
            model.names[0],
            address_of(listener),
            model.settings.model,
            ", ".join(model.settings.triton),
        )
    if not (settings.api_key or ip_address(listener.getsockname()[0]).is_loopback):
        log.warning(
            "Anyone who can reach %s can use the gateway: set --api-key.", address_of(listener)
        )
