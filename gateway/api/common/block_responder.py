"""The base of the Responses and Messages responders, whose APIs send a chat reply as blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gateway.api.common.params.conversation import ConversationParams
from gateway.api.common.responder import Responder, Result
from gateway.chat.reply.blocks import Block, Change, add_parts, close_last
from gateway.chat.reply.parts import Part, Reasoning
from gateway.generation.update import Ending, Update
from gateway.stream import Finish


class BlockResponder(Responder, ABC):
    """Groups a chat reply into blocks: a run of reasoning, a run of text, or one tool call.

    A subclass renders the blocks in its API's format.
    """

    def __init__(self, params: ConversationParams) -> None:
        self.stream, self._includes_reasoning = params.stream, params.include_reasoning
        self.is_prewarm, self.reports_output = params.is_prewarm, not params.is_prewarm
        self.blocks: list[Block] = []
        self._has_opened = False

    @abstractmethod
    def opening_events(self) -> bytes:
        """The server-sent events that start a streamed reply, before its first content block."""

    @abstractmethod
    def start_events(self, block: Block) -> bytes:
        """The server-sent events that announce a new content block, which is still empty."""

    @abstractmethod
    def delta_events(self, block: Block, text: str) -> bytes:
        """The server-sent events that add text to the content block that is being streamed."""

    @abstractmethod
    def end_events(self, block: Block) -> bytes:
        """The server-sent events that tell the client that a content block has ended."""

    @abstractmethod
    def finish_events(self, finish: Finish) -> bytes:
        """The server-sent events that end a successful reply, after its last content block."""

    @abstractmethod
    def whole(self, finish: Finish) -> Any:
        """The JSON of an unstreamed reply."""

    def open_once(self) -> bytes:
        """The events that start a streamed reply, or nothing if they have already been sent."""
        had_opened, self._has_opened = self._has_opened, True
        return b"" if had_opened else self.opening_events()

    def events(self, position: int, update: Update) -> bytes:
        events = self.open_once()
        for change, block in self._changes(update.parts, update.ending):
            if change == "delta":
                events += self.delta_events(block, block.pieces[-1])
            else:
                events += self.start_events(block) if change == "start" else self.end_events(block)
        if isinstance(update.ending, Finish):
            events += self.finish_events(self._reported(update.ending))
        return events

    def body(self, results: list[Result]) -> Any:
        [result] = results
        for _ in self._changes(result.parts, result.finish):
            pass
        return self.whole(self._reported(result.finish))

    def _reported(self, finish: Finish) -> Finish:
        if self.is_prewarm:
            return replace(finish, reason="length", generated_tokens=0, reasoning_tokens=0)
        return finish

    def _changes(self, parts: Sequence[Part], ending: Ending | None) -> Iterator[Change]:
        if self.is_prewarm:
            return
        if not self._includes_reasoning:
            parts = [part for part in parts if not isinstance(part, Reasoning)]
        yield from add_parts(self.blocks, parts)
        # After an error, the last content block stays open: a client takes a closed one as whole.
        if isinstance(ending, Finish):
            yield from close_last(self.blocks, is_at_limit=ending.reason == "length")
