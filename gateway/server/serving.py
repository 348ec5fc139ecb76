"""Running the HTTP server under uvicorn, in one worker process or several."""

import gc
import logging
import math
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from gateway import logs
from gateway.call_batcher import CallBatcher
from gateway.config.file import ConfigFile
from gateway.config.settings import ServerSettings, Settings
from gateway.observability.metrics import SHARED_FOLDER
from gateway.server import log_queue
from gateway.server.announcement import announce_start
from gateway.server.app import create_app
from gateway.server.handover import STORE_SOCKET, FromParent, Handover
from gateway.server.protocol import HttpProtocol
from gateway.server.reload import Reloader, changes_to, keep_fixed_settings
from gateway.server.served import Served
from gateway.server.sockets import address_of, listen
from gateway.server.tls import check_certificate, with_certificate_in
from gateway.server.workers import HUNG_AFTER_S, Workers, shut_down_with_parent
from gateway.store.embedded import serve_workers
from gateway.triton.client import run_blocking

log = logging.getLogger(__name__)

# Extra time after the shutdown grace period, for clients to read their streams' last events.
LAST_EVENTS_S = 2
# uvloop accepts one connection per socket in each loop iteration, so a busy worker keeps new
# clients waiting. A single worker therefore listens on this many copies of the socket. With several
# workers the delay is useful, because it steers new clients to the least busy one.
ACCEPTS_PER_ITERATION = 4
# The GIL switch interval. The event loop gives up the GIL for each token, and waits this long to
# get it back while a thread works on a long request. Python's default of 5 ms would starve the
# streams.
GIL_SWITCH_S = 0.0001


def serve(
    all_settings: Sequence[Settings], listener: socket.socket, file: ConfigFile | None = None
) -> None:
    """Run the HTTP server until a signal stops it. `all_settings` has an entry for each model."""
    check_certificate(all_settings[0])
    # Load the models before starting workers, so that a bad setting is reported only once.
    config, settings = Served.load(all_settings), all_settings[0]
    listeners, metrics_port = [listener], None
    if settings.metrics_port is not None:
        listeners.append(listen(settings.host, settings.metrics_port, flag="--metrics-port"))
        metrics_port = listeners[-1].getsockname()[1]
    log_queue.log_in_background()
    announce_start(config, listener)
    if metrics_port:
        url = f"{settings.scheme}://{address_of(listeners[-1])}"
        log.info("Metrics are at %s/metrics, with no key.", url)
    if settings.workers == 1:
        listeners += [listener.dup() for _ in range(ACCEPTS_PER_ITERATION - 1)]
        make_app = partial(_app, config, file, metrics_port)
        uvicorn.Server(server_config(settings, make_app)).run(listeners)
        return
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="triton-gateway-")))
        os.environ[SHARED_FOLDER] = str(folder)
        serve_workers(settings, folder / STORE_SOCKET)
        handover = Handover(folder)
        handover.copy_files(config)
        handover.publish(config, is_reload=False)

        def pass_on(new: Served, is_reload: bool) -> None:
            nonlocal settings
            settings = keep_fixed_settings(settings, new.settings)
            handover.publish(new._replace(settings=settings), is_reload)

        if file or config.undecided:
            poll = changes_to(file, run_blocking)
            reloader = Reloader(config, poll, run_blocking, handover.copy_files, pass_on)
            stack.enter_context(reloader.running())
        del config  # The parent process needs the loaded models only to validate a reload.
        make_app = partial(_worker_app, folder, metrics_port)
        Workers(server_config(with_certificate_in(folder, settings), make_app), listeners).run()


def server_config(settings: ServerSettings, make_app: Callable[[], FastAPI]) -> uvicorn.Config:
    writes = CallBatcher(waits_if_overloaded=True)
    protocol = partial(HttpProtocol, timeout_s=settings.client_timeout, writes=writes)
    return uvicorn.Config(
        make_app,
        factory=True,
        loop="gateway.server.event_loop:EventLoop",
        http=protocol,  # type: ignore[arg-type]
        workers=settings.workers,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        log_config=None,
        access_log=False,
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=math.ceil(settings.shutdown_grace) + LAST_EVENTS_S,
        timeout_worker_healthcheck=HUNG_AFTER_S,
        timeout_keep_alive=math.ceil(settings.keep_alive),
    )


def _worker_app(folder: Path, metrics_port: int | None) -> FastAPI:
    parent = FromParent(folder)
    logs.configure(parent.state.settings.log_format)
    log_queue.log_in_background()
    shut_down_with_parent()
    # Workers ignore SIGHUP: the parent does the reload.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return _app(parent.state.load(), parent, metrics_port)


def _app(
    config: Served, origin: ConfigFile | FromParent | None, metrics_port: int | None
) -> FastAPI:
    app = create_app(config, origin, metrics_port)
    # Run the cycle collector rarely. Requests are freed by reference counting, and a collection
    # pauses every stream.
    gc.freeze()
    gc.set_threshold(20_000, 5, 5)
    sys.setswitchinterval(GIL_SWITCH_S)
    return app
