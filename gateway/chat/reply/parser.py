"""Turning one request's tokens into the typed parts of a chat reply."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import takewhile

from gateway.chat.reply.parts import CallPart, CallStart, Part, Reasoning, Text, ToolCall
from gateway.chat.reply.repeated_tag import RepeatedTagFilter
from gateway.chat.reply.syntax.reader import TextEnding
from gateway.chat.reply.tool_parser import ToolCallParser
from gateway.chat.tool_use import ToolUse
from gateway.errors import GatewayError
from gateway.stream import Finish, Token


class ReplyParser:
    """Reads one chat reply. Pass each token to `feed`, and then the stream's ending to `flush`."""

    def __init__(
        self,
        tool_use: ToolUse | None,
        *,
        streamed: bool = True,
        streams_arguments: bool = False,
        tag_in_prompt: str | None = None,
    ) -> None:
        """`tag_in_prompt` is a closing reasoning tag that ends the prompt, if there is one."""
        self._tool_use, self._streamed = tool_use, streamed
        self._tool_parser: ToolCallParser | None = None
        if tool_use:
            self._tool_parser = ToolCallParser(tool_use, streams_arguments=streams_arguments)
        self._repeated_tag = RepeatedTagFilter(tag_in_prompt) if tag_in_prompt else None
        self._thought: list[str] = []
        self._unsent_thought: list[str] = []
        self._drops_call = False
        self.has_tool_calls = self.ended_in_call = self.ended_in_reasoning = False

    @property
    def thought(self) -> str:
        """The model's reasoning text so far, recorded only if the reply may have tool calls."""
        return "".join(self._thought)

    def feed(self, token: Token) -> list[Part]:
        if self._repeated_tag:
            token = self._repeated_tag.feed(token)
        parts: list[Part] = [Reasoning(token.reasoning)] if token.reasoning else []
        if self._tool_parser is None:
            return [*parts, Text(token.text)] if token.text else parts
        if token.reasoning:
            self._thought.append(token.reasoning)
            # When not streaming, hold the reasoning back: it may end in a tool call to extract.
            if not self._streamed:
                self._unsent_thought.append(token.reasoning)
                parts = []
        if not (parts or token.markers or self._unsent_thought):
            plain = self._tool_parser.feed_if_plain(token.text)
            if plain is not None:
                return plain
        for segment in token.segments():
            parts += self._take_thought() + self._filtered(self._tool_parser.feed(segment))
        return parts

    def flush(self, ending: Finish | GatewayError) -> list[Part]:
        parts = self.feed(self._repeated_tag.flush()) if self._repeated_tag else []
        if not (self._tool_use and self._tool_parser):
            return parts
        self.ended_in_call = self._tool_parser.is_in_call
        last = self._tool_parser.flush(_text_ending(ending, self._tool_use))
        if isinstance(ending, Finish) and ending.ended_in_reasoning:
            self.ended_in_reasoning = True
            if ending.reason == "eos_token":
                last += self._calls_that_end_the_thought(self._tool_use)
        return parts + self._take_thought() + self._filtered(last)

    def text_before_arguments(self, call_id: str, escape: Callable[[str], str]) -> str:
        assert self._tool_parser
        return self._tool_parser.text_before_arguments(call_id, escape)

    def _calls_that_end_the_thought(self, tool_use: ToolUse) -> list[Part]:
        """The tool calls at the end of reasoning that the model never closed."""
        # In reasoning, a tool-call marker is plain text, so this parser expects no special tokens.
        self._tool_parser = ToolCallParser(replace(tool_use, special_markers={}))
        parts = self._tool_parser.feed(self.thought) + self._tool_parser.flush("complete")
        calls = list(takewhile(lambda part: isinstance(part, ToolCall), reversed(parts)))[::-1]
        if calls and isinstance(calls[0], ToolCall) and self._unsent_thought:
            self._unsent_thought = [self._tool_parser.text_before_call(calls[0]).rstrip()]
        return calls

    def _take_thought(self) -> list[Part]:
        thought, self._unsent_thought = "".join(self._unsent_thought), []
        return [Reasoning(thought)] if thought else []

    def _filtered(self, parts: Iterable[Part]) -> list[Part]:
        """Filter out all calls but the first, if parallel calls are off."""
        assert self._tool_use
        kept = []
        for part in parts:
            if isinstance(part, ToolCall | CallStart):
                self._drops_call = self.has_tool_calls and not self._tool_use.parallel
                self.has_tool_calls = True
            if not (self._drops_call and isinstance(part, CallPart)):
                kept.append(part)
        return kept


def _text_ending(ending: Finish | GatewayError, tool_use: ToolUse) -> TextEnding:
    if isinstance(ending, GatewayError) or ending.reason == "length":
        return "cut_short"
    stop = ending.matched_stop
    is_closer = isinstance(stop, str) and stop.strip() in tool_use.format.closers
    return "complete" if stop is None or is_closer else "stopped"
