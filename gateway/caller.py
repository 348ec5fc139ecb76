"""What any layer may know about the client of the current request. Tasks and threads inherit it."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar

# Tells clients apart, by address and by key's name, so that they can take turns.
identity: ContextVar[Hashable] = ContextVar("identity", default=None)
# Whether the client may see how the gateway is set up: it has an --api-key, or no key is needed.
is_operator: ContextVar[bool] = ContextVar("is_operator", default=False)
has_left: ContextVar[Callable[[], bool]] = ContextVar("has_left", default=lambda: False)


class CallerLeft(Exception):
    """The client has disconnected, so the rest of its request's work is dropped."""


def raise_if_left() -> None:
    """Call this between the steps of long work on a thread, which cannot be cancelled."""
    if has_left.get()():
        raise CallerLeft
