"""Finding tool calls in a streamed answer, for any model family's format."""

import json
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gateway.chat.reply.argument_types import ValueSchema
from gateway.chat.reply.parts import (
    CallArguments,
    CallBreak,
    CallStart,
    MalformedCall,
    Part,
    Text,
    ToolCall,
)
from gateway.chat.reply.syntax.reader import Malformed, Reader, Reading, TextEnding
from gateway.chat.reply.tool_format import CallBuilder
from gateway.chat.tool_use import ToolUse
from gateway.stream.events import Marker

# The most characters parsed at a time, since backtracking after a bad call copies the unread text.
SLICE_CHARS = 4096
# After a malformed tool call, the parser backtracks to the next opening tag. After rereading this
# many characters it goes back only to the last one, so that bad calls do not take quadratic time.
MAX_REREAD_CHARS = 2000
# What may come between two tool calls or end a list of them, and a closing brace too many.
SEPARATORS = (",", ";", "]", "}")
PLAIN_NAME, LONGEST_NAME = re.compile(r"\w+"), 128
# Arguments that a model has put inside one more object, as in a call that is written in JSON.
WRAPPED = re.compile(r'\{"(arguments|parameters)": (\{.*\})\}', re.DOTALL)
# The name of a tool where a call in a list would have it: as a JSON value or key, or in Python.
NEXT_IN_LIST = re.compile(r"""(?:"name"\s*:|,\s*\{(?:"\w+"\s*:)?)\s*"([^"]+)"|,\s*([\w.-]+)\(""")


class _Place(NamedTuple):
    """Where a tool call and its arguments start in the transcript, and what is missing between."""

    call: int
    arguments: int
    lead_in: str


class ToolCallParser:
    """Splits a streamed answer into text and tool calls, wherever its chunks break.

    A call is held until it is complete, because a malformed one is returned as text. With
    `streams_arguments`, a call to a tool that is not strict is passed on as it comes.
    """

    def __init__(self, tool_use: ToolUse, *, streams_arguments: bool = False) -> None:
        self._tool_use, self._format = tool_use, tool_use.format
        self._streams_arguments = streams_arguments and tool_use.may_stream_arguments
        self._reader = Reader(tool_use.special_markers)
        self._reading = self._read_answer()
        self._tags = self._format.openers + self._format.closers + tool_use.framing.ends
        self._tag_starts = frozenset(tag[0] for tag in self._tags)
        self._is_in_text = False  # Whether the parser is reading plain text, up to the next tag.
        self._parts: list[Part] = []
        # Whitespace is held back, and dropped if it turns out to be next to a tool call.
        self._whitespace: list[str] = []
        self._after_call = self._awaits_closer = False
        # The answer's text that has been parsed so far, with one string for each `_cut`.
        self._transcript: list[str] = []
        self._places: dict[str, _Place] = {}  # By the call's id.
        self._arguments_at = self._reread_chars = 0
        self._streamed_call: CallBuilder | None = None
        self.is_in_call = False

    def feed(self, segment: str | Marker) -> list[Part]:
        if isinstance(segment, str) and len(segment) > SLICE_CHARS:
            slices = (segment[n : n + SLICE_CHARS] for n in range(0, len(segment), SLICE_CHARS))
            return [part for text in slices for part in self.feed(text)]
        self._reader.add(segment)
        return self._resume()

    def feed_if_plain(self, text: str) -> list[Part] | None:
        """What `feed` would give for text that is outside any call, and can start no tag."""
        if not (self._is_in_text and self._reader.consume_if_plain(text, self._tag_starts)):
            return None
        self._add_text(text)
        parts, self._parts = self._parts, []
        return parts

    def flush(self, ending: TextEnding) -> list[Part]:
        """End the answer, and return the text and tool calls that were still held back.

        The last tool call may lack its closing tag, which callers often send as a stop. If the
        token limit or an error cut the answer short, such a call is returned as text.
        """
        self._reader.ending = ending
        parts = self._resume()
        if (whitespace := "".join(self._whitespace)) and not self._after_call:
            parts.append(Text(whitespace))
        return parts

    def text_before_call(self, call: ToolCall) -> str:
        return self._reader.spelled("".join(self._transcript[: self._places[call.id].call]))

    def text_before_arguments(self, call_id: str, escape: Callable[[str], str]) -> str:
        """The answer up to a tool call's arguments, escaped except for its real special tokens."""
        place = self._places[call_id]
        text = escape("".join(self._transcript[: place.arguments]))
        # A tokenizer joins a space to what follows it, so a prompt must not end with one.
        return (self._reader.spelled(text) + place.lead_in).rstrip()

    def _resume(self) -> list[Part]:
        next(self._reading, None)
        self._pass_on_arguments()
        parts, self._parts = self._parts, []
        return parts

    def _read_answer(self) -> Reading[None]:
        reader, openers = self._reader, self._format.openers
        starts, ends = self._tool_use.framing
        is_answer = False
        if starts:
            skipped = yield from reader.skip(starts)
            is_answer = bool(skipped.strip())
            self._add_text("" if is_answer else skipped)
        if (bare_start := self._format.bare_start) is not None and not (
            is_answer and not bare_start
        ):
            self._add_text((yield from reader.space()))
            if not bare_start or (yield from reader.peek(*openers, bare_start)) == bare_start:
                yield from self._read_calls()
        while found := (yield from self._read_text()):
            if found in ends:
                # The markup that ends an answer is text, unless only calls come after it.
                text = yield from reader.skip(ends + starts)
                if not ((yield from reader.peek(*openers)) or reader.ends_before(ends)):
                    self._add_text(text)
                continue
            if found in openers:
                yield from self._read_calls()
                continue
            yield from reader.accept(found)
            if not (self._after_call or self._awaits_closer):
                self._add_text(found)
            self._awaits_closer = False

    def _read_text(self) -> Reading[str | None]:
        """Read plain text. Returns the tag that follows it, or None at the answer's end."""
        self._is_in_text = True
        tag = yield from self._reader.until(self._tags, self._add_text)
        self._is_in_text = False
        return tag

    def _read_calls(self) -> Reading[None]:
        """Read an opening tag and the tool calls after it, up to the next tag or plain text."""
        reader, openers = self._reader, self._format.openers
        start = self._cut()
        self._awaits_closer = False
        # Read every opening tag: a tag around all the tool calls may precede the first call's own.
        opening = yield from reader.skip(openers)
        is_marked = not "```json".startswith(opening.strip())  # A code fence is just bare JSON.
        yield from reader.accept("[")
        while True:
            call = CallBuilder(self._format, self._tool_use.schema_document, self._on_progress)
            self.is_in_call, reader.known = True, _odd(self._tool_use.schemas)
            try:
                yield from self._format.syntax.read(reader, call)
                closer, space = yield from self._read_end_of_call()
            except Malformed:
                yield from self._read_malformed(call, start)
                return
            finally:
                self.is_in_call = False
            end = self._cut()
            is_listed = call.name in self._tool_use.schemas
            if is_listed or (is_marked and call.name not in self._tool_use.withheld):
                self._finish_call(call, start)
                self._awaits_closer = not closer
                self._add_text("" if closer else space)
            else:
                self._add_text(reader.spelled("".join(self._transcript[start:])))
            is_last = yield from reader.peek(*openers, *self._tool_use.framing.ends)
            if closer or is_last or reader.ends_before(openers):
                return
            start = end

    def _read_end_of_call(self) -> Reading[tuple[str | None, str]]:
        """Read the end of a tool call. Returns its closing tag, if any, and the last whitespace."""
        reader, closers = self._reader, self._format.closers
        space = yield from reader.space()
        # A tag may itself start with a separator's character, as MiniMax M3's do.
        while not (yield from reader.peek(*self._tags)) and (yield from reader.accept(*SEPARATORS)):
            space = yield from reader.space()
        closer = yield from reader.accept(*closers)
        if closers and not closer and reader.ending == "cut_short" and reader.ends_before(closers):
            raise Malformed
        return closer, space

    def _cut(self) -> int:
        """Append the newly parsed text to `_transcript`, and return the index of the next piece."""
        self._transcript.append(self._reader.cut())
        return len(self._transcript)

    def _on_progress(self, call: CallBuilder) -> None:
        self._arguments_at = self._cut()
        if not call.has_started:
            return
        self._reader.known = _odd(self._tool_use.schema_document(call.name).field_names)
        # A call to a strict tool is not streamed, since invalid arguments must be generated again.
        if call.name in self._tool_use.strict:
            # Stop streaming later tool calls too, so that the calls stay in order.
            self._streams_arguments = False
        if self._streams_arguments and call.name in self._tool_use.schemas:
            self._streamed_call = call
            self._add_call(CallStart(call.name, call.id))

    def _pass_on_arguments(self) -> None:
        if (call := self._streamed_call) and (text := "".join(call.arguments)):
            self._parts.append(CallArguments(text))
            call.arguments.clear()

    def _finish_call(self, call: CallBuilder, start: int) -> None:
        if call is self._streamed_call:
            self._pass_on_arguments()
        else:
            self._places[call.id] = _Place(start, self._arguments_at, "")
            self._add_call(ToolCall(call.name, self._unwrapped(call), call.id))

    def _unwrapped(self, call: CallBuilder) -> str:
        text = "".join(call.arguments)
        if not (found := WRAPPED.fullmatch(text)) or len(json.loads(text, parse_int=str)) > 1:
            return text
        is_slip = ValueSchema.of(call.schema_of(call.name)).rules_out(found[1])
        return found[2] if is_slip else text

    def _add_call(self, part: ToolCall | CallStart) -> None:
        self._whitespace, self._after_call = [], True
        self._parts.append(part)

    def _read_malformed(self, call: CallBuilder, start: int) -> Reading[None]:
        """Emit a malformed tool call as text, or mark it broken if it has been streamed."""
        reader, openers, closers = self._reader, self._format.openers, self._format.closers
        self._cut()
        if call is self._streamed_call:
            self._pass_on_arguments()
            self._parts.append(CallBreak())
            return
        is_listed = call.name in self._tool_use.schemas
        kept = self._arguments_at if is_listed else start
        text = "".join(self._transcript[kept:])
        # Backtrack, so that an unclosed string or a stray opening tag hides no later tool call.
        if reader.ending != "cut_short" or is_listed:
            whole, to_first = text, self._reread_chars <= MAX_REREAD_CHARS
            text = reader.rewind(openers, whole, to_first=to_first)
            if is_listed and len(text) == len(whole):
                text = reader.rewind(closers, whole, to_first=False)
            self._reread_chars += len(whole) - len(text)
        self._transcript[kept:] = [text]
        if not is_listed:
            self._add_text(reader.spelled(text))
            return
        # Read the rest of the call too, so that none of it is left as text if it is repaired.
        self.is_in_call = True
        is_closed = yield from reader.until(openers + closers, lambda _: None)
        yield from reader.skip(closers)
        self._cut()
        text = reader.spelled("".join(self._transcript[start:]))
        names = NEXT_IN_LIST.findall("".join(self._transcript[kept:]))
        hides_call = any((first or second) in self._tool_use.schemas for first, second in names)
        if hides_call or not (is_closed or reader.ending == "complete"):
            self._add_text(text)
            return
        self._places[call.id] = _Place(start, kept, call.lead_in)
        self._parts.append(MalformedCall("".join(self._whitespace) + text, call.name, call.id))
        self._whitespace, self._after_call = [], False

    def _add_text(self, text: str) -> None:
        if visible := text.rstrip():
            self._parts.append(Text("".join(self._whitespace) + visible))
            self._whitespace, self._after_call = [], False
        if len(visible) < len(text):
            self._whitespace.append(text[len(visible) :])


def _odd(names: Iterable[str]) -> list[str]:
    """The names that have punctuation in them, at which a syntax might otherwise end a name."""
    return [n for n in names if not PLAIN_NAME.fullmatch(n) and 0 < len(n) <= LONGEST_NAME]
