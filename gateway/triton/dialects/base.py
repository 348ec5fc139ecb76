"""What the gateway needs of any kind of model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gateway.request import Ids, Request


@dataclass(frozen=True, slots=True)
class Job:
    """A request, with what the backend is told about its end."""

    id: str
    request: Request
    end_id: int | None
    stop_words: Sequence[Ids]
    bad_words: Sequence[Ids]


@dataclass(slots=True)
class Chunk:
    ids: Sequence[int]
    logprobs: Sequence[float] | None = None
    final: bool = False
    whole: bool = False  # The only response, from a model that does not stream.


@dataclass(frozen=True, slots=True)
class Exchange:
    """One generation in a model's own terms."""

    request: Any
    stop_request: Any | None  # None if the model takes none.
    read: Callable[[Any, bool], Chunk]  # From a response, and whether it is the final one.


class Dialect(Protocol):
    name: str
    streams: bool
    abilities: list[str]

    def exchange(self, job: Job) -> Exchange:
        """Raises `InvalidRequest`, naming the input, if the model cannot do the job."""
