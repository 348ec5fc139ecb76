"""Putting a conversation in order, before any chat template sees it.

Clients send results in any order, behind other messages, twice or not at all. Most templates pair
a result with a call by position alone. Afterwards, each call's result follows its message in the
order of the calls, ids are unique, and no two messages of the assistant's are adjacent.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby

from gateway.chat.reply.parts import ToolCall
from gateway.chat.request import Message

NO_RESULT = "[This call has no result.]"


def in_order(messages: Sequence[Message], *, wants_reply: bool) -> list[Message]:
    """The conversation in order, with `is_current` set on the assistant's turn in progress."""
    ordered = list(_merged(_paired(_merged(messages))))
    if not wants_reply and messages[-1].role == "assistant":
        while ordered[-1].role == "tool":  # The conversation stops before these calls' results.
            ordered.pop()
    for position in reversed(range(len(ordered))):
        message = ordered[position]
        is_unfinished = position == len(ordered) - 1 and not wants_reply
        if message.role == "assistant" and (message.tool_calls or is_unfinished):
            ordered[position] = replace(message, is_current=True)
        if ends_turn(message):
            break
    return ordered


def ends_turn(message: Message) -> bool:
    """Whether a message ends a tool loop. Templates may drop the thinking that is before it."""
    if message.role == "user":
        return not message.tool_name
    return message.role == "assistant" and not message.tool_calls


def as_user_message(result: Message) -> Message:
    """A tool's result as text, for when it has no call or the template has no role for it."""
    source = result.tool_name or "a tool call"
    return Message(role="user", content=f"Result of {source}:\n{result.content}", tool_name=source)


def _merged(messages: Iterable[Message]) -> Iterator[Message]:
    """Merge each run of assistant messages into one, with their reasoning, text and tool calls."""
    for is_reply, group in groupby(messages, lambda message: message.role == "assistant"):
        run = list(group)
        if not is_reply or len(run) == 1:
            yield from run
            continue
        yield replace(
            run[0],
            content="\n".join(piece.content for piece in run if piece.content),
            reasoning="\n".join(piece.reasoning for piece in run if piece.reasoning) or None,
            tool_calls=[call for piece in run for call in piece.tool_calls],
        )


def _paired(messages: Iterable[Message]) -> list[Message]:
    pairing = _Pairing()
    for message in messages:
        if message.role == "tool":
            pairing.add_result(message)
        else:
            pairing.add(message)
    return pairing.messages


class _Pairing:
    """Reserves a place after each call, and moves the call's result there when it comes."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._vacant: set[int] = set()  # The reserved places, as indices of `messages`.
        self._by_id: dict[str, deque[int]] = {}
        self._tool_names: dict[str, str] = {}  # By call id.
        # For clients that leave ids out: the places of the last reply's calls by their tool's name,
        # with all of them under "" for a result that has no name either; and of those with no id.
        self._by_name: dict[str, deque[int]] = defaultdict(deque)
        self._without_id: deque[int] = deque()
        self._ids = {""}
        self._spare_ids = (f"call{number:05}" for number in count())

    def add(self, message: Message) -> None:
        if message.role in ("user", "assistant"):
            self._by_name.clear()
            self._without_id.clear()
        if not (given := message.tool_calls):
            self.messages.append(message)
            return
        calls = [ToolCall(call.name, call.arguments, self._unique(call.id)) for call in given]
        self.messages.append(message if calls == given else replace(message, tool_calls=calls))
        # If an id is used again, its result is for the latest call that has it.
        self._by_id |= {call.id: deque() for call in given}
        for call, given_id in zip(calls, (call.id for call in given), strict=True):
            self._tool_names[given_id] = call.name if given_id else ""
            self._vacant.add(place := len(self.messages))
            by_id = self._by_id[given_id] if given_id else self._without_id
            for places in (by_id, self._by_name[call.name], self._by_name[""]):
                places.append(place)
            self.messages.append(
                Message(role="tool", content=NO_RESULT, tool_call_id=call.id, tool_name=call.name)
            )

    def add_result(self, result: Message) -> None:
        if result.tool_call_id:
            places = self._by_id.get(result.tool_call_id) or self._without_id
        else:
            places = self._by_name[result.tool_name]
        while places:
            if (place := places.popleft()) in self._vacant:
                self._vacant.remove(place)
                reserved = self.messages[place]
                self.messages[place] = replace(reserved, content=result.content, extra=result.extra)
                return
        name = result.tool_name or self._tool_names.get(result.tool_call_id, "")
        self.messages.append(as_user_message(replace(result, tool_name=name)))

    def _unique(self, call_id: str) -> str:
        while call_id in self._ids:
            call_id = next(self._spare_ids)
        self._ids.add(call_id)
        return call_id
