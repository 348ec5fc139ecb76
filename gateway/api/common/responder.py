"""The interface that a wire format implements to answer one HTTP request."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from gateway.api.common.encoding import event
from gateway.chat.reply.parts import Part
from gateway.errors import GatewayError
from gateway.generation.generation import Generation
from gateway.generation.update import Ending, Update
from gateway.request import TokenScore
from gateway.stream import Finish, Token


@dataclass(slots=True)
class Result:
    """All the updates of one generation, collected for an unstreamed reply."""

    tokens: list[Token] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    ending: Ending | None = None
    prompt_scores: Sequence[TokenScore] = ()
    embedding: NDArray[Any] | None = None

    def add(self, update: Update) -> None:
        if update.token:
            self.tokens.append(update.token)
        self.parts += update.parts
        self.prompt_scores = update.prompt_scores or self.prompt_scores
        self.ending, self.embedding = update.ending, update.embedding

    @property
    def finish(self) -> Finish:
        """The generation's `Finish`. The caller must know that it did not end in an error."""
        assert isinstance(self.ending, Finish)
        return self.ending

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)


class Responder:
    """Holds the generations that one HTTP request asks for, and renders their output.

    A `position` is an index into `generations`. Running them and writing to the client is the job
    of `Reply`, which calls `events` if `stream` is true, and `body` if not.
    """

    generations: Sequence[Generation]
    stream: bool
    # If true, one generation's error cancels the others and becomes the whole request's error.
    fails_fast = True
    # If true, generations that cannot all have a stream at once run a few at a time.
    may_run_in_turns = False
    # What `usage` counts, and so what a key is charged: one prompt for this many generations, and
    # their output or not.
    choices_per_prompt, reports_output = 1, True

    def error_context(self, position: int) -> AbstractContextManager[None]:
        """A context manager that adds to a validation error which item of a batch it is about."""
        return nullcontext()

    def events(self, position: int, update: Update) -> bytes:
        """The server-sent events for one update of a generation.

        If its ending is an error, `error_event` is called next to report it.
        """
        raise NotImplementedError

    def error_event(self, position: int, body: Any) -> bytes:
        """The event that reports a generation's error. `body` is the error in this API's JSON."""
        return event(body)

    def streams_early_error(self, error: GatewayError) -> bool:
        """Whether to report an error before the first token as an event, not as an HTTP status."""
        return False

    def keep_alive(self) -> bytes:
        """What to send on a silent stream, so that neither a proxy nor the client times it out."""
        return b": waiting\n\n"

    def closing_events(self, finishes: list[Finish]) -> bytes:
        """The events that close the stream, once its last generation has finished normally."""
        return b""

    async def conclude(self) -> bytes:
        """Do what must be done before the client sees the reply end, such as storing it.

        Returns a stream's very last events. For an unstreamed reply, this is called after `body`.
        """
        return b""

    def body(self, results: list[Result]) -> Any:
        """The JSON of an unstreamed reply. Results can be errors only if `fails_fast` is false."""
        raise NotImplementedError
