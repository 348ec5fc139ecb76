"""Finding a model's parsers by rendering made-up conversations through its chat template.

Searching the template's source would be brittle, since it can build a delimiter in many ways.
"""

from contextlib import suppress
from typing import Any

from gateway.chat.families import REASONING_PARSERS, TOOL_PARSERS
from gateway.chat.prompt.template import PROBE_TOOL, ChatTemplate
from gateway.chat.reply.parts import ToolCall
from gateway.chat.reply.tool_parser import ToolCallParser
from gateway.chat.request import Message
from gateway.chat.tool_use import ToolUse
from gateway.errors import InvalidRequest

QUESTION = Message(role="user", content="Probe question")
ANSWER = Message(role="assistant", content="Probe answer", reasoning="Probe thought")
# The id has Kimi's form, because its template writes the id in place of the tool's name.
CALL = ToolCall("probe", '{"key": "Probe value"}', "functions.probe:0")
RESULT = Message(role="tool", content="Probe result", tool_call_id=CALL.id)


def fitting_tool_parsers(template: ChatTemplate) -> list[str] | None:
    """The parsers that read back a call as the template writes it. None if it writes no calls."""
    turn = Message(role="assistant", tool_calls=[CALL])
    rendered = _render(template, [QUESTION, turn, RESULT], tools=[PROBE_TOOL])
    if "Probe value" not in rendered:
        return None
    # A format with no opener is found only where the reply starts, which the prompt shows.
    prompt = _render(template, [QUESTION], tools=[PROBE_TOOL])
    is_prefix = prompt and rendered.startswith(prompt)
    reply = rendered[len(prompt) :] if is_prefix else rendered.partition(QUESTION.content)[2]
    return [name for name in TOOL_PARSERS if _reads_back(name, reply)]


def fitting_reasoning_parser(template: ChatTemplate) -> str | None:
    """The parser whose tags the template writes, in a prompt or in an earlier reply."""
    turn = Message(role="assistant", reasoning=ANSWER.reasoning, tool_calls=[CALL])
    rendered = "".join(
        _render(template, messages, enable_thinking=is_on, tools=tools, add_generation_prompt=adds)
        for messages, tools, adds in (
            ([QUESTION], None, True),
            ([QUESTION, ANSWER], None, False),
            ([QUESTION, turn, RESULT], [PROBE_TOOL], True),
        )
        for is_on in (True, False)
    )
    return next((name for name, tags in REASONING_PARSERS.items() if tags.open in rendered), None)


def lists_tools(template: ChatTemplate) -> bool:
    return CALL.name in _render(template, [QUESTION], tools=[PROBE_TOOL])


def plain_chat(template: ChatTemplate) -> str:
    """A rendered conversation with no tools, which shows the template's turn markers."""
    chat = [QUESTION, Message(role="assistant", content=ANSWER.content), QUESTION]
    return _render(template, chat) + _render(template, [Message(role="system", content="A"), *chat])


def after_reply(template: ChatTemplate) -> str:
    """What the template writes after the text of a reply that ends the conversation."""
    chat = [QUESTION, Message(role="assistant", content=ANSWER.content)]
    return _render(template, chat, add_generation_prompt=False).partition(ANSWER.content)[2].strip()


def _reads_back(parser_name: str, reply: str) -> bool:
    parser = ToolCallParser(ToolUse(TOOL_PARSERS[parser_name], {CALL.name: {}}))
    calls = [p for p in parser.feed(reply) + parser.flush("complete") if isinstance(p, ToolCall)]
    return [call.arguments for call in calls] == [CALL.arguments]


def _render(template: ChatTemplate, messages: list[Message], **variables: Any) -> str:
    """The prompt, or "" if the template refuses these messages."""
    with suppress(InvalidRequest):
        return template.render(messages, variables)
    return ""
