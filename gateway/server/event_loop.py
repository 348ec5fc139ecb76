"""The event loop of a worker: uvloop, changed to keep gRPC's responses flowing while it is busy."""

from collections.abc import Callable
from contextlib import suppress
from socket import socket
from typing import Any

import uvloop

GRPC_POLLER = "PollerCompletionQueue"
TLS_HANDSHAKE_S = 10  # Until its handshake ends, a connection is under none of our other limits.


class EventLoop(uvloop.Loop):
    """Empties gRPC's wake-up socket at each wake-up.

    gRPC's poller thread writes a byte to that socket for each event. Its callback handles all
    waiting events, but reads only one byte. When the loop's iterations are long, as in a burst of
    new requests, a few hundred bytes fill the socket, the poller blocks, and every stream stalls.
    """

    def add_reader(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:  # type: ignore[override]
        if GRPC_POLLER in repr(callback):
            super().add_reader(fd, _empty_then_call, fd, callback, *args)
        else:
            super().add_reader(fd, callback, *args)

    async def create_server(self, *args: Any, **options: Any) -> Any:
        if options.get("ssl"):
            options["ssl_handshake_timeout"] = TLS_HANDSHAKE_S
        return await super().create_server(*args, **options)


def _empty_then_call(wake_ups: socket, callback: Callable[..., Any], *args: Any) -> None:
    with suppress(BlockingIOError):
        wake_ups.recv(4096)
    while True:
        # The callback raises at an event that is left over from a closed loop, such as the one that
        # asked Triton at start-up. The events behind it have just lost their bytes, so go on.
        with suppress(RuntimeError):
            callback(*args)
            return
