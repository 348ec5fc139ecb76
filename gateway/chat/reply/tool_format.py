"""The types with which a model family describes and parses its tool-call syntax."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.chat.reply.parts import new_call_id
from gateway.chat.reply.syntax.reader import Reader, Reading
from gateway.grammar.references import SchemaDocument
from gateway.request import ReasoningTags


class CallBuilder:
    """Collects one tool call's name, id and arguments while a model family's parser reads it."""

    def __init__(
        self, schema_of: Callable[[str], SchemaDocument], on_start: Callable[["CallBuilder"], None]
    ) -> None:
        self.schema_of, self._on_start = schema_of, on_start
        self.name = self.id = ""
        self.arguments: list[str] = []  # The fragments of the JSON object of the call's arguments.
        self.write = self.arguments.append

    def start(self, name: str, call_id: str | None = None) -> None:
        """Name the tool, where its arguments begin. A call without an id gets a random one."""
        self.name, self.id = name, call_id or new_call_id()
        self._on_start(self)

    @property
    def has_started(self) -> bool:
        return bool(self.id)


@dataclass(frozen=True)
class ToolFormat:
    """How a model family delimits and spells tool calls."""

    # Parses one tool call, from after an opening tag or the previous call. Raises `Malformed`.
    read_call: Callable[[Reader, CallBuilder], Reading[None]]
    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    # The delimiters inside a tool call, listed because a tokenizer may have them as special tokens.
    inner_delimiters: tuple[str, ...] = ()
    # A reply that starts with this text is tool calls even with no opening tag. "" matches any.
    bare_start: str | None = None
    # Reasoning tags that are needed to find the tool calls, and so override --reasoning-parser.
    required_tags: ReasoningTags | None = None

    @property
    def delimiters(self) -> tuple[str, ...]:
        return (*self.openers, *self.closers, *self.inner_delimiters)
