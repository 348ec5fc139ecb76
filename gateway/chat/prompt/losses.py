"""Finding out whether a chat template has dropped or misplaced a part of a conversation.

`seems_whole` looks for the conversation's own words in the prompt, which is quick. But templates
may edit text, so a miss proves nothing. The exact test is to render the conversation again with a
unique label in each text, thought, call and argument, and to see which labels come out.
"""

import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from gateway.chat.prompt import images
from gateway.chat.prompt.message_dicts import as_object, as_string
from gateway.chat.reply.parts import ToolCall
from gateway.chat.request import SYSTEM_ROLES, Message
from gateway.request import ReasoningTags

KINDS = ("system message", "message", "thought", "tool call", "tool result")
# A label is a number, so that it can be an argument too: this prefix, a kind, and a serial number.
PREFIX = str(10**6 + secrets.randbelow(9 * 10**6))
LABEL = re.compile(rf"{PREFIX}\d{{8}}")
EDGE = 60  # How many characters at each end of a text `seems_whole` looks for.
SAME_IN_JSON = re.compile(r'[^"\\\x00-\x1f]+')  # Some templates write a text as a JSON string.


def seems_whole(fitted: Sequence[Message], prompt: str) -> bool:
    """Whether the prompt has both ends of each text, and each call's name and arguments."""
    position = 0
    arguments: list[str] = []  # Those of the last call, which a template may put in any order.
    for text, call in _in_order(fitted):
        for words in _ends_of(text):
            start, position = position, prompt.find(words, position)
            if position < 0 or any(prompt.find(each, start, position) < 0 for each in arguments):
                return False
            position, arguments = position + len(words), []
        for key, value in as_object(call.arguments).items() if call else ():
            arguments += _ends_of(key) + (_ends_of(value) if isinstance(value, str) else [])
    return True


def labelled(messages: Sequence[Message], tags: ReasoningTags | None = None) -> list[Message]:
    """An ordered conversation with labels on everything that its prompt must have."""
    numbers = count()

    def label(kind: str) -> str:
        return f"{PREFIX}{KINDS.index(kind)}{next(numbers):07}"

    def with_labels(text: str, kind: str) -> str:
        return f"{label(kind)} {text} {label(kind)}" if text.strip() else text

    def argument(value: Any) -> Any:
        if isinstance(value, dict):
            return {key + label("tool call"): argument(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(argument, value))
        if isinstance(value, str):
            return with_labels(value, "tool call")
        return int(label("tool call")) if value and value is not True else value

    def labelled_call(call: ToolCall) -> ToolCall:
        arguments = as_string(argument(as_object(call.arguments)))
        return ToolCall(call.name + label("tool call"), arguments, call.id)

    def labelled_message(message: Message) -> Message:
        kind = {"user": "message", "assistant": "message", "tool": "tool result"}.get(message.role)
        # Reasoning that is written into an answer is the template's to drop.
        start = 0
        if tags and message.role == "assistant" and tags.close in message.content:
            start = message.content.index(tags.close) + len(tags.close)
        text = with_labels(message.content[start:], kind or "system message")
        return replace(
            message,
            content=message.content[:start] + text,
            reasoning=with_labels(_current_thought(message), "thought") or message.reasoning,
            tool_calls=list(map(labelled_call, message.tool_calls)),
        )

    return list(map(labelled_message, messages))


def first_loss(fitted: Sequence[Message], prompt: str) -> str | None:
    """The kind of the first label that a prompt lacks, or has before that of an earlier message."""
    places = {found[0]: found.start() for found in reversed(list(LABEL.finditer(prompt)))}
    reached = 0
    for message in fitted:
        parts = _in_order([message])
        labels = LABEL.findall(" ".join(text + (c.arguments if c else "") for text, c in parts))
        for label in labels:
            if places.get(label, -1) < reached:
                return KINDS[int(label[len(PREFIX)])]
        # A template may put the leading system messages anywhere. Mistral Nemo's has them last.
        if reached or message.role not in SYSTEM_ROLES:
            reached = max((places[label] for label in labels), default=reached)
    return None


def _in_order(messages: Sequence[Message]) -> Iterator[tuple[str, ToolCall | None]]:
    """Each text that a prompt must have. A tool's name comes with its call."""
    for message in messages:
        yield from ((text, None) for text in (_current_thought(message), message.content) if text)
        yield from ((call.name, call) for call in message.tool_calls)


def _ends_of(text: str) -> list[str]:
    """The words at the start and end of a text, as a template would write them even as JSON."""
    text = images.MARK.sub("\n", text) if images.END in text else text
    ends = text if len(text) <= 2 * EDGE else f"{text[:EDGE]}\n{text[-EDGE:]}"
    return [words for run in SAME_IN_JSON.findall(ends) if (words := run.strip())]


def _current_thought(message: Message) -> str:
    return (message.is_current and message.reasoning) or ""
