"""The types that describe how a model writes tool calls, and that collect a call as it is read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gateway.chat.reply.parts import new_call_id
from gateway.chat.reply.syntax.reader import Reader, Reading
from gateway.grammar.references import SchemaDocument
from gateway.request import ReasoningTags


class CallBuilder:
    """Collects one tool call's name and arguments while a `CallSyntax` reads it."""

    def __init__(
        self,
        tool_format: "ToolFormat",
        schema_of: Callable[[str], SchemaDocument],
        on_progress: Callable[["CallBuilder"], None],
    ) -> None:
        """`on_progress` is called once the tool is named, and again where the arguments start."""
        self.format, self.schema_of, self._on_progress = tool_format, schema_of, on_progress
        self.name, self.id = "", new_call_id()
        self.has_started = False
        self.lead_in = ""  # What the model has yet to write before the arguments.
        self.arguments: list[str] = []  # The fragments of the JSON object of the call's arguments.
        self.write = self.arguments.append

    def set_name(self, name: str, lead_in: str) -> None:
        self.name, self.lead_in = name, lead_in
        self._on_progress(self)

    def start(self) -> None:
        """Mark the place where the arguments begin."""
        self.has_started, self.lead_in = True, ""
        self._on_progress(self)


class CallSyntax(Protocol):
    """How one tool call is spelled, between the tags that open and close it."""

    @property
    def name(self) -> str:
        """A few words that describe the syntax to an operator."""

    @property
    def delimiters(self) -> tuple[str, ...]:
        """The tags inside a call, listed because a tokenizer may have them as special tokens."""

    def read(self, reader: Reader, call: CallBuilder) -> Reading[None]:
        """Parse a call, from after an opening tag or the previous call. Raises `Malformed`."""


@dataclass(frozen=True)
class ToolFormat:
    """How a model family delimits and spells tool calls.

    A call may follow any of the `openers`, and be followed by any of the `closers`. So a model may
    leave out a tag around all its calls, or one around each.
    """

    syntax: CallSyntax
    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    # A reply that starts with this text is tool calls even with no opening tag. "" matches any.
    bare_start: str | None = None
    # Reasoning tags that are needed to find the tool calls, and so override --reasoning-parser.
    required_tags: ReasoningTags | None = None

    @property
    def delimiters(self) -> tuple[str, ...]:
        return (*self.openers, *self.closers, *self.syntax.delimiters)


class Framing(NamedTuple):
    """The markup that a family writes around its answer, such as `<response>`, to be dropped."""

    starts: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()


NO_FRAMING = Framing()
