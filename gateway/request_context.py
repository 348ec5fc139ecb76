"""The current HTTP request's id, key name and timings, kept in a context variable for all code."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field


class Interrupted(Exception):
    """Raised at a `checkpoint`, to stop the work of reading a request."""


class ClientLeft(Interrupted):
    """The client has disconnected, so the rest of its request's work is dropped."""


@dataclass(slots=True)
class RequestContext:
    """One HTTP request's identity and progress, filled in by its tasks and threads as they go."""

    id: str = ""
    client_address: str | None = None
    # When each phase began, such as reading the body or waiting in the queue, by `monotonic`.
    phase_starts: dict[str, float] = field(default_factory=dict)
    # The route's path pattern, recorded in place of the real path, which can hold a client's text.
    route: str = ""
    key_name: str | None = None
    key_priority: int = 0
    # Whether the client may see how the gateway is set up: it has an --api-key, or none is needed.
    is_operator: bool = False
    model_name: str | None = None
    is_logged: bool = False  # Whether the request's log line is written, or left to a generation.
    on_checkpoint: Callable[[], None] | None = None


CURRENT: ContextVar[RequestContext] = ContextVar("request_context")


def current() -> RequestContext:
    """The current request's context, which its tasks, timers and threads inherit.

    Outside any request, this returns a blank context that nothing else reads.
    """
    return CURRENT.get(None) or RequestContext()


def checkpoint() -> None:
    """Raise `Interrupted` if the request's work should stop, such as after a disconnect.

    Threads cannot be cancelled, so long work calls this now and then.
    """
    if check := current().on_checkpoint:
        check()
