"""Putting an agent's messages into an order of roles that the chat template accepts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Self

from gateway.chat.prompt.template import PROBE_TOOL, ChatTemplate
from gateway.chat.reply.parts import ToolCall
from gateway.chat.request import SYSTEM_ROLES, Message, Role


@dataclass(frozen=True)
class TurnOrder:
    """Which orders of roles a chat template allows.

    Coding agents send several user messages in a row, and system messages between turns. Many
    templates raise on either.
    """

    takes_system_role: bool
    roles_refused_before_user: frozenset[Role]

    @classmethod
    def detect(cls, template: ChatTemplate) -> Self:
        """Find which orders of roles a chat template accepts, by rendering probe conversations."""
        user, call = Message(role="user", content="Hi"), ToolCall("probe", "{}")
        result = Message(role="tool", content="Done", tool_call_id=call.id)

        def accepts(*messages: Message) -> bool:
            return bool(template.try_render(messages, tools=[PROBE_TOOL]))

        starts = [[user], [user, Message(role="assistant", tool_calls=[call]), result]]
        return cls(
            accepts(Message(role="system", content="Be kind"), user) or not accepts(user),
            frozenset(start[-1].role for start in starts if not accepts(*start, user)),
        )

    def arrange(self, messages: Sequence[Message]) -> list[Message]:
        """Make late system messages user messages, and merge those that the template refuses.

        Moving a system message to the top would change the prompt's start, and so spoil the
        backend's prefix cache on every turn.
        """
        kept_roles = SYSTEM_ROLES if self.takes_system_role else ()
        leading = list(takewhile(lambda message: message.role in kept_roles, messages))
        groups = [[message] for message in leading]
        for message in messages[len(leading) :]:
            if message.role in SYSTEM_ROLES:
                message = replace(message, role="user")
            role_before = groups[-1][0].role if groups else None
            if message.role == "user" and role_before in self.roles_refused_before_user:
                groups[-1].append(message)
            else:
                groups.append([message])
        return [
            replace(group[0], content="\n\n".join(m.content for m in group)) for group in groups
        ]


def merge_assistant_messages(messages: Iterable[Message]) -> Iterator[Message]:
    """Merge each run of assistant messages into one, with their reasoning, text and tool calls."""
    for is_reply, run in groupby(messages, lambda message: message.role == "assistant"):
        if not is_reply:
            yield from run
            continue
        pieces = list(run)
        yield Message(
            role="assistant",
            content="\n".join(piece.content for piece in pieces if piece.content),
            reasoning="\n".join(piece.reasoning for piece in pieces if piece.reasoning) or None,
            tool_calls=[call for piece in pieces for call in piece.tool_calls],
        )
