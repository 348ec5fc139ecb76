"""Running the HTTP server."""

import logging
import socket
from functools import partial

import uvicorn
from fastapi import FastAPI
from uvicorn.supervisors import Multiprocess

from gateway import logs
from gateway.api.app import create_app
from gateway.api.shutdown import SHUTDOWN_GRACE_S
from gateway.generation.model import Model
from gateway.generation.models import Models
from gateway.settings import Settings
from gateway.sockets import address_of

log = logging.getLogger(__name__)

# After the grace period, for the last events to reach clients that are still reading.
LAST_EVENTS_S = 2


def serve(settings: Settings, listener: socket.socket) -> None:
    model = Model(settings)  # Here first, so that a mistake is told once and not by every worker.
    models = Models([model])
    log.info(
        "Serving %s at http://%s, from model %r on Triton at %s.",
        model.names[0],
        address_of(listener),
        settings.model,
        model.replica.address,
    )
    alone = settings.workers == 1
    config = uvicorn.Config(
        partial(create_app, settings, models) if alone else partial(_worker_app, settings),
        factory=True,
        workers=settings.workers,
        log_config=None,
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_GRACE_S + LAST_EVENTS_S,
    )
    if alone:
        uvicorn.Server(config).run([listener])
    else:
        Multiprocess(config, sockets=[listener]).run()


def _worker_app(settings: Settings) -> FastAPI:
    logs.configure()
    return create_app(settings, Models([Model(settings)]))
