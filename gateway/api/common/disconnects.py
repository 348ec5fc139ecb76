"""Noticing that a client has left. ASGI would need a task for each request to wait for that."""

import asyncio

from starlette.types import Scope
from uvicorn.protocols.http.flow_control import FlowControl

DISCONNECT = "gateway.disconnect"  # The ASGI scope key of a connection's `Disconnect`.


class Disconnect:
    """The end of one client's connection, which the HTTP protocol reports by setting `future`.

    The end is seen only while the socket is being read, which `flow` controls.
    """

    def __init__(self, flow: FlowControl) -> None:
        self.flow, self.future = flow, asyncio.Future[None]()


def watch_for_disconnect(scope: Scope) -> asyncio.Future[None]:
    """A future that completes when the client leaves.

    Call this once the body has been read, because it resumes reading from the socket.
    """
    disconnect: Disconnect = scope[DISCONNECT]
    # uvicorn stops reading from the socket during a long body, and would not see it close.
    disconnect.flow.resume_reading()
    return disconnect.future
