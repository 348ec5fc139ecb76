"""The description of a model family's tool-call syntax."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from gateway.chat.reply.syntax.reader import Reader, Reading
from gateway.grammar.references import SchemaDocument
from gateway.request import ReasoningTags


class CallBuilder(Protocol):
    """Receives one tool call while a family's parser reads it."""

    has_started: bool

    @property
    def schema(self) -> SchemaDocument:
        """The schema of the called tool's arguments."""

    def start(self, name: str, call_id: str | None = None) -> None:
        """Name the tool. Call this where its arguments begin. Without an id, one is made up."""

    def write(self, text: str) -> None:
        """Add to the arguments, which must come to one JSON object."""


@dataclass(frozen=True)
class ToolFormat:
    """How a model family delimits and spells tool calls."""

    # Reads one call, starting after an opener or after the previous call. Raises `Malformed`.
    read_call: Callable[[Reader, CallBuilder], Reading[None]]
    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    # The other delimiters that `read_call` looks for, which a tokenizer may have as special tokens.
    inner_delimiters: tuple[str, ...] = ()
    # A reply that starts with this text is read as tool calls even with no opener. "" means always.
    bare_start: str | None = None
    # The reasoning tags without which calls cannot be found, whatever --reasoning-parser says.
    required_tags: ReasoningTags | None = None

    @property
    def delimiters(self) -> tuple[str, ...]:
        return (*self.openers, *self.closers, *self.inner_delimiters)
