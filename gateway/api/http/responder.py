"""What a wire format provides: one HTTP call's generations, and how to show them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from gateway.generation.generation import Ending, Generation
from gateway.stream import Token


class Result(NamedTuple):
    tokens: list[Token]
    ending: Ending

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)


class Responder(ABC):
    generations: Sequence[Generation]
    stream: bool
    fails_as_one = True  # One generation's error ends the others, and is the call's error.

    def blame(self, position: int) -> AbstractContextManager[None]:
        """Makes a refusal that is raised inside it say which generation it is about."""
        return nullcontext()

    @abstractmethod
    def events(self, position: int, tokens: list[Token], ending: Ending | None) -> bytes:
        """For one generation's new tokens, and with the last of them its ending."""

    @abstractmethod
    def body(self, results: list[Result]) -> Any:
        """The unstreamed reply. It has no errors to show, if the call fails as one."""
