"""Finding the system and user messages that a chat template drops, and merging them into others."""

import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

from gateway.chat.prompt.history import Conversation
from gateway.chat.request import SYSTEM_ROLES
from gateway.errors import InvalidRequest

MUST_BE_KEPT = (*SYSTEM_ROLES, "user")
LABEL = re.compile(r"ProbeMessage(\d{1,9})")

Render = Callable[[Conversation], str]


def render_without_loss(conversation: Conversation, render: Render) -> str:
    """Render a conversation, turning any system message that the template drops into user text.

    What a template drops can depend on the whole conversation: Mistral Nemo's keeps the system
    message only if the last message is the user's. So this is checked for each prompt.
    """
    prompt = render(conversation)
    if _shows_each_in_order(conversation, prompt) or not (lost := _lost(conversation, render)):
        return prompt
    merged = _merged(conversation, lost)
    if still_lost := _lost(merged, render):
        raise InvalidRequest(
            f"This model's chat template would leave out a {merged[min(still_lost)]['role']} "
            "message of this conversation. Send fewer messages, or start the gateway with a "
            "--chat-template that keeps them all."
        )
    return render(merged)


def _must_be_kept(message: Mapping[str, Any]) -> bool:
    return message["role"] in MUST_BE_KEPT and bool(message["content"].strip())


def _shows_each_in_order(conversation: Conversation, prompt: str) -> bool:
    """Whether the prompt has each system and user message verbatim, which spares a re-rendering."""
    roles = [message["role"] for message in conversation]
    if any(role in SYSTEM_ROLES and before not in SYSTEM_ROLES for before, role in pairwise(roles)):
        # Chat templates often drop a system message in mid-conversation, and searching the prompt
        # would miss that if a reply quotes its text.
        return False
    end = 0
    for message in filter(_must_be_kept, conversation):
        text = message["content"].strip()
        start = prompt.find(text, end)
        if start < 0:
            return False
        end = start + len(text)
    return True


def _lost(conversation: Conversation, render: Render) -> set[int]:
    """The indices of the messages that the chat template drops from the prompt.

    Each message is found by a label appended to it, since a template may edit the text itself.
    """
    positions = {n for n, message in enumerate(conversation) if _must_be_kept(message)}
    labelled = list(conversation)
    for n in positions:
        labelled[n] = labelled[n] | {"content": f"{labelled[n]['content']} ProbeMessage{n}"}
    return positions - set(map(int, LABEL.findall(render(labelled))))


def _merged(conversation: Conversation, lost: set[int]) -> Conversation:
    """Turn each message that the chat template drops into a user message.

    Each is joined to any user message beside it.
    """
    groups: list[Conversation] = []
    for position, message in enumerate(conversation):
        if position in lost:
            message = message | {"role": "user"}
        is_beside_loss = position in lost or position - 1 in lost
        if is_beside_loss and groups and groups[-1][0]["role"] == message["role"] == "user":
            groups[-1].append(message)
        else:
            groups.append([message])
    return [group[-1] | {"content": "\n\n".join(m["content"] for m in group)} for group in groups]
