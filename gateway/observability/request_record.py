"""What is known about the current HTTP request, for its log line and its span."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from time import monotonic

# In the order in which a request goes through them. Reading includes tokenizing.
PHASES = ("read", "grammar", "queue", "first_token", "generation")
FIELD_OF = {phase: f"{phase}_s" for phase in PHASES}
# Receives a model's name, and input and output tokens that were used.
Charge = Callable[[str, int, int], None]


@dataclass(slots=True)
class RequestRecord:
    """Filled in as the request goes on, by its task and by the threads that work for it."""

    first_byte_at: float = field(default_factory=monotonic)
    route: str = ""  # The route's path pattern. The real path could hold a client's text.
    key: str | None = None
    model: str | None = None
    charge: Charge | None = None
    is_reported: bool = False
    _starts: dict[str, float] = field(default_factory=dict)

    def begin(self, phase: str) -> None:
        self._starts[phase] = monotonic()

    def times(self, **more_starts: float) -> dict[str, float | None]:
        """The seconds spent in each phase and in all, until now. None for a phase not reached."""
        starts, now = {"read": self.first_byte_at} | self._starts | more_starts, monotonic()
        times: dict[str, float | None] = dict.fromkeys(FIELD_OF.values())
        for phase, (start, end) in zip(starts, pairwise([*starts.values(), now]), strict=True):
            times[FIELD_OF[phase]] = round(end - start, 3)
        times["total_s"] = round(now - self.first_byte_at, 3)
        return times


_current: ContextVar[RequestRecord] = ContextVar("request_record")


def start(first_byte_at: float) -> RequestRecord:
    _current.set(record := RequestRecord(first_byte_at))
    return record


def current() -> RequestRecord:
    """The current request's record. Outside a request it is a new one, which nothing reads."""
    return _current.get(None) or RequestRecord()
