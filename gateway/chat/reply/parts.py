"""The typed parts of a chat reply. Each chat API renders these in its own wire format."""

import secrets
import string
from dataclasses import dataclass, field

CALL_ID_LENGTH = 9  # Mistral's chat templates raise on a tool call id of any other length.
RANDOM = secrets.SystemRandom()


def new_call_id() -> str:
    """A random id. A model's own, such as Kimi's, would repeat in a conversation."""
    return "".join(RANDOM.choices(string.ascii_letters + string.digits, k=CALL_ID_LENGTH))


@dataclass(slots=True)
class Text:
    """A non-empty fragment of the model's answer."""

    text: str


@dataclass(slots=True)
class MalformedCall(Text):
    """All the text of a broken call to a listed tool. It stays text, unless it is repaired."""

    name: str = ""
    id: str = ""


@dataclass(slots=True)
class Reasoning:
    """A non-empty fragment of the reasoning that the model writes before its answer."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A complete tool call, either in a reply or in an earlier message of the conversation."""

    name: str
    arguments: str  # The call's arguments: a JSON object, serialized as text.
    id: str = field(default_factory=new_call_id)


@dataclass(slots=True)
class CallStart:
    """The start of a tool call whose arguments are streamed, as the `CallArguments` after it."""

    name: str
    id: str


@dataclass(slots=True)
class CallArguments:
    """A non-empty fragment of the JSON arguments of the latest `CallStart`."""

    text: str


class CallBreak:
    """Marks the streamed call in progress as malformed or cut off, so that no client runs it."""


CallPart = ToolCall | CallStart | CallArguments | CallBreak
Part = Text | Reasoning | CallPart
