"""Running the HTTP server."""

import gc
import logging
import math
import os
import socket
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from ipaddress import ip_address

import uvicorn
from fastapi import FastAPI
from uvicorn.supervisors import Multiprocess

from gateway import logs
from gateway.api.http.protocol import Connection
from gateway.call_batcher import CallBatcher
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.observability.metrics import SHARED_FOLDER
from gateway.server.app import create_app
from gateway.server.sockets import address_of
from gateway.settings import Settings

log = logging.getLogger(__name__)

# After the grace period, for the last events to reach clients that are still reading.
LAST_EVENTS_S = 2
# uvloop accepts one connection a turn on each socket, so tokens can keep new clients waiting.
# That is welcome only among several workers, where it sends them to the least busy.
ACCEPTS_A_TURN = 4


def serve(each_model: Sequence[Settings], listener: socket.socket) -> None:
    settings = each_model[0]
    # Here first, so that a mistake is told once and not by every worker.
    models = ModelRegistry([Model(model_settings) for model_settings in each_model])
    _announce(settings, models, listener)
    if settings.workers == 1:
        listeners = [listener, *(listener.dup() for _ in range(ACCEPTS_A_TURN - 1))]
        uvicorn.Server(server_config(settings, partial(_app, settings, models))).run(listeners)
        return
    del models
    with tempfile.TemporaryDirectory(prefix="triton-gateway-metrics-") as folder:
        os.environ[SHARED_FOLDER] = folder
        _Workers(server_config(settings, partial(_worker_app, each_model)), [listener]).run()


class _Workers(Multiprocess):
    def terminate_all(self) -> None:
        # Left open, it would keep new connections waiting for the whole grace period.
        for listener in self.sockets:
            listener.close()
        super().terminate_all()


def server_config(settings: Settings, make_app: Callable[[], FastAPI]) -> uvicorn.Config:
    connection = partial(Connection, timeout_s=settings.client_timeout, writes=CallBatcher())
    return uvicorn.Config(
        make_app,
        factory=True,
        http=connection,  # type: ignore[arg-type]
        workers=settings.workers,
        log_config=None,
        access_log=False,
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=math.ceil(settings.shutdown_grace) + LAST_EVENTS_S,
        timeout_worker_healthcheck=60,  # Loading a large tokenizer holds the GIL for seconds.
    )


def _worker_app(each_model: Sequence[Settings]) -> FastAPI:
    logs.configure(each_model[0].log_format)
    return _app(each_model[0], ModelRegistry([Model(settings) for settings in each_model]))


def _app(settings: Settings, models: ModelRegistry) -> FastAPI:
    app = create_app(settings, models)
    # A request's objects die by their reference counts, and searching them for cycles is waste.
    gc.freeze()
    gc.set_threshold(20_000, 5, 5)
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
