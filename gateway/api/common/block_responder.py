"""A chat reply as a sequence of blocks, the form in which Responses and Messages both send it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gateway.api.common.responder import Responder, Result
from gateway.chat.reply.parts import CallArguments, CallBreak, CallStart, Reasoning, Text, ToolCall
from gateway.generation.chat import ChatGeneration
from gateway.generation.leg import Ending
from gateway.stream import Finish, Token


@dataclass(slots=True)
class Block:
    """A run of reasoning, a run of text, or one tool call."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""  # The called tool.
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    is_open: bool = True
    is_broken: bool = False  # Whether it is a streamed call that turned out malformed or cut off.
    is_whole: bool = False  # Whether the model finished it, and no limit or error cut it off.

    @property
    def text(self) -> str:
        """The reasoning, the text, or the call's JSON arguments."""
        return "".join(self.pieces)


class BlockResponder(Responder):
    """Groups one chat generation's parts into blocks. A subclass renders them in its format."""

    generations: Sequence[ChatGeneration]  # A subclass sets this to its one generation.

    def __init__(self, *, stream: bool, includes_reasoning: bool = True) -> None:
        self.stream, self._includes_reasoning = stream, includes_reasoning
        self.blocks: list[Block] = []
        self._has_opened = False

    @abstractmethod
    def opening_events(self) -> bytes:
        """The events that start the stream."""

    @abstractmethod
    def start_events(self, block: Block) -> bytes:
        """The events that announce a block, which is still empty."""

    @abstractmethod
    def delta_events(self, block: Block, text: str) -> bytes:
        """The events that add text to the open block."""

    @abstractmethod
    def end_events(self, block: Block) -> bytes:
        """The events that close a block."""

    @abstractmethod
    def finish_events(self, finish: Finish) -> bytes:
        """The events that end the stream normally, once every block is closed."""

    @abstractmethod
    def whole(self, finish: Finish) -> Any:
        """The JSON of an unstreamed reply."""

    def open_once(self) -> bytes:
        """The opening events, unless they have been sent."""
        had_opened, self._has_opened = self._has_opened, True
        return b"" if had_opened else self.opening_events()

    def events(self, position: int, tokens: list[Token], ending: Ending | None) -> bytes:
        events = self.open_once() + self._read_output(ending)
        return events + self.finish_events(ending) if isinstance(ending, Finish) else events

    def body(self, results: list[Result]) -> Any:
        [(_, finish)] = results
        assert isinstance(finish, Finish)
        self._read_output(finish)
        return self.whole(finish)

    def _read_output(self, ending: Ending | None) -> bytes:
        """Add the generation's new parts to the blocks. In a stream, return the events for that."""
        events = []
        for _, parts in self.generations[0].take_output():
            for part in parts:
                if isinstance(part, CallBreak):
                    self.blocks[-1].is_broken = True
                    continue
                if isinstance(part, Reasoning) and not self._includes_reasoning:
                    continue
                if block := self._block_started_by(part):
                    events += [
                        self._close_block(),
                        self.start_events(block) if self.stream else b"",
                    ]
                    self.blocks.append(block)
                if not isinstance(part, CallStart):
                    text = part.arguments if isinstance(part, ToolCall) else part.text
                    self.blocks[-1].pieces.append(text)
                    if self.stream:
                        events.append(self.delta_events(self.blocks[-1], text))
                if isinstance(part, ToolCall):
                    events.append(self._close_block())
        # An error leaves the block open, since a client takes a closed one to be whole.
        if isinstance(ending, Finish):
            events.append(self._close_block(is_at_limit=ending.reason == "length"))
        return b"".join(events)

    def _block_started_by(
        self, part: Text | Reasoning | ToolCall | CallStart | CallArguments
    ) -> Block | None:
        """A new block for a part, or None if the part continues the last one."""
        if isinstance(part, Text | Reasoning):
            kind: Literal["text", "reasoning"] = "text" if isinstance(part, Text) else "reasoning"
            continues = self.blocks and self.blocks[-1].kind == kind
            return None if continues else Block(len(self.blocks), kind)
        if isinstance(part, CallArguments):
            return None
        return Block(len(self.blocks), "call", part.name, part.id)

    def _close_block(self, *, is_at_limit: bool = False) -> bytes:
        if not (self.blocks and self.blocks[-1].is_open):
            return b""
        block = self.blocks[-1]
        block.is_open = False
        block.is_whole = not (block.is_broken if block.kind == "call" else is_at_limit)
        # Agents run a call as soon as it is closed. They know that the limit can cut one off.
        is_announced = self.stream and (block.is_whole or is_at_limit)
        return self.end_events(block) if is_announced else b""
