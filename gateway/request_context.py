"""What every layer may know about the HTTP request that it is working for."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field


class ClientLeft(Exception):
    """The client has disconnected, so the rest of its request's work is dropped."""


@dataclass(slots=True)
class RequestContext:
    """One HTTP request's identity and progress, filled in by its tasks and threads as they go."""

    id: str = ""
    client_address: str | None = None
    # When each phase began, such as reading the body or waiting in the queue, by `monotonic`.
    phase_starts: dict[str, float] = field(default_factory=dict)
    route: str = ""  # The route's path pattern. The real path could hold a client's text.
    key_name: str | None = None
    # Whether the client may see how the gateway is set up: it has an --api-key, or none is needed.
    is_operator: bool = False
    model_name: str | None = None
    is_logged: bool = False  # Whether the request has its log line, or a generation will write one.
    has_client_left: Callable[[], bool] | None = None


CURRENT: ContextVar[RequestContext] = ContextVar("request_context")


def current() -> RequestContext:
    """The current request's context, which its tasks, timers and threads inherit.

    Outside any request, this returns a blank context that nothing else reads.
    """
    return CURRENT.get(None) or RequestContext()


def raise_if_client_left() -> None:
    """Raise `ClientLeft` after a disconnect. Threads cannot be cancelled, so long work polls."""
    if (has_left := current().has_client_left) and has_left():
        raise ClientLeft
