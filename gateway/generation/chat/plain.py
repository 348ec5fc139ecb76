"""A chat reply that takes one request to the backend."""

import logging
from dataclasses import replace
from typing import NamedTuple

from gateway.chat.prepared import PreparedChat
from gateway.chat.reply.parser import ReplyParser
from gateway.chat.reply.parts import Part
from gateway.chat.tool_use import ToolUse
from gateway.errors import InternalError
from gateway.generation.generation import Generation
from gateway.generation.leg import Ending
from gateway.model.model import Model
from gateway.request import Request
from gateway.stream import Finish, Token
from gateway.stream.events import NO_ID

log = logging.getLogger(__name__)


class Output(NamedTuple):
    """A token, and the parts of the reply that it completed."""

    token: Token
    parts: list[Part]

    @classmethod
    def without_token(cls, parts: list[Part]) -> "Output":
        return cls(Token(NO_ID, ""), parts)


class ChatGeneration(Generation):
    """A generation that also reads its tokens as the parts of a chat reply.

    After each delivery of tokens, call `take_output` for their parts.
    """

    def __init__(self, model: Model, request: Request, chat: PreparedChat) -> None:
        super().__init__(model, request)
        self._chat = replace(chat, prompt="", messages=())  # Or a long stream would keep them.
        self._parser = self._new_parser(chat.tool_use)
        self._output: list[Output] = []

    def take_output(self) -> list[Output]:
        """The output since the last call. The EOS token is replaced by one of id -1."""
        output, self._output = self._output, []
        return output

    def _run(self) -> None:
        self._leg.start(self._telemetry, self._on_tokens)

    def _new_parser(self, tool_use: ToolUse | None) -> ReplyParser:
        streamed = self.request.streamed
        return ReplyParser(
            tool_use,
            streamed=streamed,
            streams_arguments=streamed and self.model.settings.stream_tool_arguments,
            tag_in_prompt=self._chat.closing_tag_in_prompt,
        )

    def _on_tokens(self, tokens: list[Token], ending: Ending | None) -> None:
        try:
            output = self._parse(tokens, ending)
        except Exception:  # A bug in a parser must not leave the client waiting.
            log.exception("Unexpected error while parsing a chat reply")
            self._leg.cancel()
            self._on_output([], InternalError())
        else:
            self._on_output(output, ending)

    def _parse(self, tokens: list[Token], ending: Ending | None) -> list[Output]:
        output = [Output(token, self._parser.feed(token)) for token in tokens]
        if isinstance(ending, Finish) and ending.reason == "eos_token":
            last, parts = output[-1]
            output[-1] = Output(Token(NO_ID, last.text, reasoning=last.reasoning), parts)
        if ending is not None and (parts := self._parser.flush(ending)):
            output.append(Output.without_token(parts))
        return output

    def _on_output(self, output: list[Output], ending: Ending | None) -> None:
        self._send(output, ending)

    def _send(self, output: list[Output], ending: Ending | None = None) -> None:
        self._output += output
        self._pass_on([token for token, _ in output], ending)
