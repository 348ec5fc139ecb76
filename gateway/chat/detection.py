"""Detecting a model's tool parser and turn markers by rendering probe chats with its template.

Searching the template's source would be brittle, since it can build a delimiter in many ways.
"""

from gateway.chat.families import TOOL_PARSERS
from gateway.chat.prompt.template import PROBE_TOOL, ChatTemplate
from gateway.chat.reply.parts import ToolCall
from gateway.chat.reply.tool_parser import ToolCallParser
from gateway.chat.request import Message
from gateway.chat.tool_use import ToolUse

QUESTION = Message(role="user", content="Probe question")
ANSWER = Message(role="assistant", content="Probe answer")
# The probe call's id has Kimi's form, because Kimi's template writes the id as the tool's name.
CALL = ToolCall("probe", '{"key": "Probe value"}', "functions.probe:0")
RESULT = Message(role="tool", content="Probe result", tool_call_id=CALL.id)


def fitting_tool_parsers(template: ChatTemplate) -> list[str] | None:
    """The tool parsers that can parse the chat template's tool calls. None if it renders none."""
    turn = Message(role="assistant", tool_calls=[CALL])
    rendered = template.try_render([QUESTION, turn, RESULT], tools=[PROBE_TOOL])
    if "Probe value" not in rendered:
        asks_for_hermes = any(traits.calls == "hermes" for traits in template.traits.values())
        return ["hermes"] if asks_for_hermes else None
    # Cut off the prompt, because a tool call with no opening tag is found only at a reply's start.
    prompt = template.try_render([QUESTION], tools=[PROBE_TOOL])
    is_prefix = prompt and rendered.startswith(prompt)
    reply = rendered[len(prompt) :] if is_prefix else rendered.partition(QUESTION.content)[2]
    return [name for name in TOOL_PARSERS if _reads_back(name, reply)]


def lists_tools(template: ChatTemplate) -> bool:
    return CALL.name in template.try_render([QUESTION], tools=[PROBE_TOOL])


def plain_chat(template: ChatTemplate) -> str:
    """A rendered conversation with no tools, which shows the template's turn markers."""
    chat, system = [QUESTION, ANSWER, QUESTION], Message(role="system", content="A")
    return template.try_render(chat) + template.try_render([system, *chat])


def after_reply(template: ChatTemplate) -> str:
    """The end-of-turn text that the chat template writes after the assistant's last message."""
    rendered = template.try_render([QUESTION, ANSWER], add_generation_prompt=False)
    return rendered.partition(ANSWER.content)[2].strip()


def _reads_back(parser_name: str, reply: str) -> bool:
    parser = ToolCallParser(ToolUse(TOOL_PARSERS[parser_name], {CALL.name: {}}))
    calls = [p for p in parser.feed(reply) + parser.flush("complete") if isinstance(p, ToolCall)]
    return [call.arguments for call in calls] == [CALL.arguments]
