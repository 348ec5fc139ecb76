"""The current HTTP request's id, key name and timings, kept in a context variable for all code."""

from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field


class Interrupted(Exception):
    """Raised at a `checkpoint`, to stop the work of reading a request."""


class ClientLeft(Interrupted):
    """The client has disconnected, so the rest of its request's work is dropped."""


@dataclass(slots=True, eq=False)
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
    max_wait_s: float = 30  # How long the request may wait for anything that the scheduler has.
    last_served_at: float = 0  # When it last got such a thing, by `monotonic`.
    # The fleets of Tritons that it uses, which a reload keeps connected. None until it is known.
    fleets: Collection[object] | None = None
    reply_headers: dict[str, str] = field(default_factory=dict)
    on_end: list[Callable[[], object]] = field(default_factory=list)  # Called after the reply.

    @property
    def caller(self) -> str | None:
        """Who takes turns with others: a named key, or else the client's address."""
        return self.client_address if self.is_operator or not self.key_name else self.key_name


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
