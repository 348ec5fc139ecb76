"""gpt-oss writes its reasoning, its answer and each tool call as a message on a channel.

A message is `HEADER<|message|>BODY<|end|>`. The header names the channel and, for a call, the tool.
`ChannelSplitter` takes the messages apart, and passes a call on to the tool parser in the form that
the chat template gives it: ` to=functions.NAME<|channel|>commentary json<|message|>{…}`.
"""

import re

from gateway.chat.reply.syntax.named_calls import NAME, NamedCall
from gateway.chat.reply.tool_format import ToolFormat
from gateway.request import ReasoningTags, ThinkingMode
from gateway.stream.events import NO_ID
from gateway.stream.reasoning import Piece, ReasoningSplitter
from gateway.stream.scanner import Scanner
from gateway.tokenizer import Tokenizer

CHANNEL, MESSAGE = "<|channel|>", "<|message|>"
BODY_START = MESSAGE.encode()
HEADER_STARTS = (b"<|start|>", b"<|channel|>", b"<|constrain|>", BODY_START, b"to=")
BODY_ENDS = (b"<|end|>", b"<|call|>", b"<|return|>")
# A message to one of the roles is no tool call, though models sometimes address one so.
RECIPIENT = re.compile(rb"\bto=(?!(?:assistant|user|all)(?:[\s<]|$))(?:functions\.)?([^<]+)")
FORMAT_NAME = re.compile(rb"\s+(json|code)?\s*$")
LONGEST_HEADER = 512  # The most bytes in a gpt-oss message header. A longer one is plain text.


class ChannelSplitter(ReasoningSplitter):
    """Splits gpt-oss's output: the `analysis` channel is reasoning, and headers are dropped.

    A message that has a recipient is a tool call. It is passed on with a header in one fixed form,
    for the tool parser.
    """

    def __init__(self, tokenizer: Tokenizer, mode: ThinkingMode) -> None:
        super().__init__(mode)
        special = tokenizer.special_by_piece
        self._end_ids = {special[end] for end in BODY_ENDS if end in special}
        self._is_in_header = mode != "open"
        # Held-back bytes: an unfinished message header, or what may be the start of an end tag.
        self._held = b""
        self._end_scanner = Scanner(BODY_ENDS)

    def awaits_tag(self, data: bytes) -> bool:
        return data in BODY_ENDS or data in HEADER_STARTS

    def ending_tags(self) -> tuple[bytes, ...] | None:
        is_in_body = not (self._is_in_header or self._held) and self._reasoning.is_empty
        return BODY_ENDS if is_in_body else None

    def split(self, piece: Piece) -> list[Piece]:
        self.last_was_reasoning = self.is_in_reasoning
        if not piece.data:  # Pass on an empty token, because its id may be a stop token id.
            return [] if self.is_in_reasoning else [piece]
        answer: list[Piece] = []
        while piece.data:
            read = self._read_header if self._is_in_header else self._read_body
            piece = piece._replace(data=read(piece, answer))
            self.last_was_reasoning |= self.is_in_reasoning
        return answer

    def flush(self) -> list[Piece]:
        held, self._held = self._held, b""
        if self.is_in_reasoning:
            self._reasoning.add(held)
        self._released += self._reasoning.flush()[0]
        is_header = self._is_in_header and held.lstrip().startswith(HEADER_STARTS)
        return [] if self.is_in_reasoning or is_header or not held else [Piece(NO_ID, held, True)]

    def _read_header(self, piece: Piece, answer: list[Piece]) -> bytes:
        """Read a token as part of a gpt-oss message header. Returns the bytes after the header."""
        text, self._held = self._held + piece.data, b""
        header, is_whole, body = text.partition(BODY_START)
        visible = text.lstrip()
        is_header = len(header) <= LONGEST_HEADER and any(
            visible.startswith(start) or start.startswith(visible) for start in HEADER_STARTS
        )
        if is_header and not is_whole:
            self._held = text
            return b""
        self._is_in_header, self._end_scanner = False, Scanner(BODY_ENDS)
        if is_header and (recipient := RECIPIENT.search(header)):
            name = FORMAT_NAME.sub(b"", recipient[1])
            call_header = b" to=functions.%b<|channel|>commentary json%b" % (name, BODY_START)
            answer.append(Piece(NO_ID, call_header, piece.may_stop))
        elif is_header and header.rpartition(b"<|channel|>")[2].startswith(b"analysis"):
            self.is_in_reasoning = True
        self.is_past_reasoning |= not self.is_in_reasoning
        return body if is_header else text

    def _read_body(self, piece: Piece, answer: list[Piece]) -> bytes:
        """Read a token as part of a gpt-oss message body. Returns the bytes after its end tag."""
        text, rest, ends = self._held + piece.data, b"", []
        # Where `<|end|>` and the like are special tokens, ordinary tokens spelling them are text.
        if not self._end_ids or piece.token_id in self._end_ids or piece.token_id == NO_ID:
            ends = self._end_scanner.feed(piece.data, first=True)
        if ends:
            end, delimiter = ends[0]
            text, rest = text[: len(self._held) + end - len(delimiter)], piece.data[end:]
        ready = len(text) - (0 if ends else self._end_scanner.undecided)
        text, self._held = text[:ready], text[ready:]
        if self.is_in_reasoning:
            self._reasoning.add(text)
            self._released += self._reasoning.release(hold=0, final=bool(ends))[0]
        else:
            answer.append(piece._replace(data=text))
        if ends:
            self._is_in_header, self.is_in_reasoning, self.is_past_reasoning = True, False, True
        return rest


REASONING_TAGS = ReasoningTags(
    f"{CHANNEL}analysis{MESSAGE}",
    "<|end|>",
    after_close="<|start|>assistant",
    answer_header=f"{CHANNEL}final{MESSAGE}",
    splitter=ChannelSplitter,
)
TOOL_FORMAT = ToolFormat(
    NamedCall((NAME, CHANNEL, "commentary", "json", MESSAGE)),
    openers=("to=functions.",),
    required_tags=REASONING_TAGS,
)
