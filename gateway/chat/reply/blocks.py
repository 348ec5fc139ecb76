"""Grouping a reply's parts into blocks, the form in which Responses and Messages both send it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from gateway.chat.reply.parts import CallBreak, CallStart, Part, Reasoning, Text, ToolCall


@dataclass(slots=True)
class Block:
    """One content block of a reply: consecutive reasoning, consecutive text, or one tool call."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""  # The tool's name, if the block is a tool call.
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    is_open: bool = True
    is_broken: bool = False  # Whether this is a streamed call that turned out malformed or cut off.
    is_whole: bool = False  # Whether the model finished the block, and no limit or error cut it.

    @property
    def text(self) -> str:
        """The block's content so far: reasoning, answer text, or a tool call's JSON arguments."""
        return "".join(self.pieces)


# A streaming event for a content block. On "delta", the new text is the block's `pieces[-1]`.
Change = tuple[Literal["start", "delta", "end"], Block]


def add_parts(blocks: list[Block], parts: Iterable[Part]) -> Iterator[Change]:
    """Add parsed output to a reply's content blocks, yielding each change as it is made."""
    for part in parts:
        if isinstance(part, CallBreak):
            blocks[-1].is_broken = True
            continue
        if block := _block_started_by(part, blocks):
            yield from close_last(blocks)
            blocks.append(block)
            yield "start", block
        if not isinstance(part, CallStart):
            blocks[-1].pieces.append(part.arguments if isinstance(part, ToolCall) else part.text)
            yield "delta", blocks[-1]
        if isinstance(part, ToolCall):
            yield from close_last(blocks)


def close_last(blocks: list[Block], *, is_at_limit: bool = False) -> Iterator[Change]:
    if blocks and (block := blocks[-1]).is_open:
        block.is_open = False
        block.is_whole = not (block.is_broken if block.kind == "call" else is_at_limit)
        # Yield no "end" event for a broken tool call, because agents run a call as soon as its
        # block ends. The exception is the token limit, which they know can cut a call off.
        if block.is_whole or is_at_limit:
            yield "end", block


def _block_started_by(part: Part, blocks: list[Block]) -> Block | None:
    """The content block that `part` opens, or None if `part` continues the last block."""
    if isinstance(part, Text | Reasoning):
        kind: Literal["text", "reasoning"] = "text" if isinstance(part, Text) else "reasoning"
        return None if blocks and blocks[-1].kind == kind else Block(len(blocks), kind)
    if isinstance(part, ToolCall | CallStart):
        return Block(len(blocks), "call", part.name, part.id)
    return None
