"""Finding out whether a chat template has dropped or misplaced a part of a conversation.

`seems_whole` looks for the conversation's own words in the prompt, which is quick. But templates
may edit text, so a miss proves nothing. The exact test is to render the conversation again with a
unique label in each text, thought, call and argument, and to see which labels come out.
"""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from gateway.chat.prompt import images
from gateway.chat.reply.parts import ToolCall
from gateway.chat.request import SYSTEM_ROLES, Message

KINDS = ("system message", "message", "thought", "tool call", "tool result")
# A label is a number, so that it can be an argument too: this prefix, a kind, and a serial number.
PREFIX = str(10**6 + secrets.randbelow(9 * 10**6))
LABEL = re.compile(rf"{PREFIX}\d{{8}}")
EDGE = 60  # How many characters at each end of a text `seems_whole` looks for.
SAME_IN_JSON = re.compile(r'[^"\\\x00-\x1f]+')  # Some templates write a text as a JSON string.


def seems_whole(fitted: Sequence[Message], prompt: str) -> bool:
    """Whether the prompt has both ends of each text and the name of each call, in order."""
    position = 0
    for message in fitted:
        for text in (_current_thought(message), message.content, *_names(message)):
            text = images.MARK.sub("\n", text) if images.END in text else text
            ends = text if len(text) <= 2 * EDGE else f"{text[:EDGE]}\n{text[-EDGE:]}"
            for words in map(str.strip, SAME_IN_JSON.findall(ends)):
                if (position := prompt.find(words, position)) < 0:
                    return False
                position += len(words)
    return True


def labelled(messages: Sequence[Message]) -> list[Message]:
    """An ordered conversation with a label on everything that its prompt must have."""
    numbers = count()

    def label(kind: str) -> str:
        return f"{PREFIX}{KINDS.index(kind)}{next(numbers):07}"

    def with_label(text: str, kind: str) -> str:
        return f"{text} {label(kind)}" if text.strip() else text

    def labelled_call(call: ToolCall) -> ToolCall:
        name, text, number, key, inner = (label("tool call") for _ in range(5))
        arguments = {"key": text, "number": int(number), f"k{key}": 0, "list": [{"inner": inner}]}
        return ToolCall(call.name + name, json.dumps(arguments), call.id)

    def labelled_message(message: Message) -> Message:
        kind = {"user": "message", "assistant": "message", "tool": "tool result"}.get(message.role)
        return replace(
            message,
            content=with_label(message.content, kind or "system message"),
            reasoning=with_label(_current_thought(message), "thought") or message.reasoning,
            tool_calls=list(map(labelled_call, message.tool_calls)),
        )

    return list(map(labelled_message, messages))


def first_loss(fitted: Sequence[Message], prompt: str) -> str | None:
    """The kind of the first label that a prompt lacks, or has before that of an earlier message."""
    places = {found[0]: found.start() for found in reversed(list(LABEL.finditer(prompt)))}
    reached = 0
    for message in fitted:
        labels = LABEL.findall(" ".join(_texts(message)))
        for label in labels:
            if places.get(label, -1) < reached:
                return KINDS[int(label[len(PREFIX)])]
        # A template may put the leading system messages anywhere. Mistral Nemo's has them last.
        if reached or message.role not in SYSTEM_ROLES:
            reached = max((places[label] for label in labels), default=reached)
    return None


def _texts(message: Message) -> Iterator[str]:
    yield from (_current_thought(message), message.content, *_names(message))
    yield from (call.arguments for call in message.tool_calls)


def _names(message: Message) -> list[str]:
    return [call.name for call in message.tool_calls]


def _current_thought(message: Message) -> str:
    return (message.is_current and message.reasoning) or ""
