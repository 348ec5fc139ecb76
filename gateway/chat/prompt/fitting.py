"""Rewriting an ordered conversation into the form that a chat template's `Traits` describe.

No step drops anything but an empty message. Each leaves earlier messages alone where it can, so
that a prompt starts with the one before, and the backend's prefix cache is hit.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice

from gateway.chat.prompt import images
from gateway.chat.prompt.history import as_user_message, ends_turn
from gateway.chat.prompt.traits import Traits
from gateway.chat.reply.parts import CALL_ID_LENGTH, ToolCall
from gateway.chat.request import SYSTEM_ROLES, Message

NO_MESSAGE = Message(role="user", content="[No message.]")


def fit(messages: Sequence[Message], traits: Traits, *, wants_reply: bool) -> list[Message]:
    """The messages to give a template. `messages` must come from `history.in_order`."""
    steps = (_with_call_ids, _with_one_call_each, _as_text, _with_preambles_placed, _with_roles)
    fitted: Iterable[Message] = messages
    for step in steps:
        fitted = step(fitted, traits)
    turns = _with_user_turns(list(fitted), traits, wants_reply)
    return turns if traits.takes_history else _as_transcript(turns, wants_reply)


def _with_call_ids(messages: Iterable[Message], traits: Traits) -> Iterator[Message]:
    if traits.call_ids == "given":
        yield from messages
        return
    new_ids, numbers = {}, count()
    for message in messages:
        for call in message.tool_calls:
            named = f"functions.{call.name}:{next(numbers)}"
            new_ids[call.id] = named if traits.call_ids == "named" else _short_id(call.id)
        calls = [replace(call, id=new_ids[call.id]) for call in message.tool_calls]
        yield replace(message, tool_calls=calls, tool_call_id=new_ids.get(message.tool_call_id, ""))


def _short_id(given: str) -> str:
    is_short = len(given) == CALL_ID_LENGTH and given.isascii() and given.isalnum()
    return given if is_short else hashlib.sha256(given.encode()).hexdigest()[:CALL_ID_LENGTH]


def _with_one_call_each(messages: Iterable[Message], traits: Traits) -> Iterator[Message]:
    """Split parallel calls, if need be, into a message for each call followed by its result."""
    rest = iter(messages)
    for message in rest:
        if traits.takes_parallel_calls or len(message.tool_calls) < 2:
            yield message
            continue
        for call in message.tool_calls:
            yield replace(message, tool_calls=[call])
            yield from islice(rest, 1)
            message = replace(message, content="", reasoning=None)


def _as_text(messages: Iterable[Message], traits: Traits) -> Iterator[Message]:
    """Write thoughts, calls and results as text, if the template has no place for them."""
    for message in messages:
        if message.is_current and message.reasoning and traits.thoughts in ("tags", "text"):
            thought, tags = message.reasoning.strip(), traits.reasoning_tags
            if tags and traits.thoughts == "tags":
                thought = f"{tags.open.strip()}\n{thought}\n{tags.close}"
            message = replace(message, reasoning=None, content=_joined(thought, message.content))
        if message.tool_calls and traits.calls != "field":
            calls = (traits.write_calls or _in_hermes_tags)(message.tool_calls)
            text = "\n".join(filter(None, [message.content, calls]))
            message = replace(message, content=text, tool_calls=())
        if message.role == "tool" and traits.results == "user":
            message = as_user_message(message)
        yield message


def _in_hermes_tags(calls: Sequence[ToolCall]) -> str:
    def one(call: ToolCall) -> str:
        name, call_id = (json.dumps(text, ensure_ascii=False) for text in (call.name, call.id))
        fields = f'"name": {name}, "arguments": {call.arguments.strip() or "{}"}, "id": {call_id}'
        return f"<tool_call>\n{{{fields}}}\n</tool_call>"

    return "\n".join(map(one, calls))


def _with_preambles_placed(messages: Iterable[Message], traits: Traits) -> Iterator[Message]:
    """Move the text beside a call to where the template shows it."""
    rest, postponed = iter(messages), list[str]()
    for message in rest:
        if postponed and ends_turn(message):
            if message.role == "assistant":
                message = replace(message, content=_joined(*postponed, message.content))
            else:
                yield Message(role="assistant", content=_joined(*postponed))
            postponed = []
        place = traits.current_preamble if message.is_current else traits.earlier_preamble
        if place == "beside" or not message.tool_calls:
            yield message
            continue
        text, calls = message.content.strip(), replace(message, content="")
        if not text:
            yield calls
        elif place == "before":
            yield from (Message(role="assistant", content=text), calls)
        elif place == "thought" and images.END not in text:
            yield replace(calls, reasoning=_joined(message.reasoning, text))
        elif place == "after":
            postponed.append(text)
            yield calls
        else:
            yield calls
            result = next(rest, Message(role="user"))
            note = f"[With this call, the assistant wrote: {text}]"
            yield replace(result, content=_joined(note, result.content))


def _with_roles(messages: Iterable[Message], traits: Traits) -> Iterator[Message]:
    """Give each message a role that the template takes at its place, or join it to the one before.

    A late system message keeps its place. At the top it would change the start of every prompt.
    """
    groups: list[list[Message]] = []
    is_leading = True
    for message in messages:
        before, author = groups[-1][0].role if groups else None, message.role
        is_leading, is_joined = is_leading and message.role in SYSTEM_ROLES, False
        if message.role in SYSTEM_ROLES:
            form = traits.system if is_leading else traits.late_system
            is_joined = form == "merged" or (form == "result" and before == "tool")
            if form in ("user", "result"):
                message = replace(message, role="user")
            elif not traits.has_developer_role:
                message = replace(message, role="system")
        if message.role == "user" and not is_joined:
            is_joined = (before == "user" and not traits.takes_users_in_a_row) or (
                before == "tool" and not traits.takes_user_after_result
            )
        if is_joined and before == "tool" and not message.tool_name:
            note = f"[End of the result. A {author} message follows.]"
            groups[-1].append(replace(message, content=f"{note}\n{message.content}"))
        elif is_joined and groups:
            groups[-1].append(message)
        elif traits.takes_empty_reply or not _is_empty_reply(message, traits):
            groups.append([message])
    for first, *others in groups:
        texts = (message.content for message in others)
        yield replace(first, content=_joined(first.content, *texts)) if others else first


def _is_empty_reply(message: Message, traits: Traits) -> bool:
    has_thought = message.reasoning and (message.is_current or traits.thoughts == "part")
    has_content = message.content.strip() or message.tool_calls or has_thought
    return message.role == "assistant" and not has_content


def _with_user_turns(messages: list[Message], traits: Traits, wants_reply: bool) -> list[Message]:
    """Add a user's message wherever the template needs one in order to let the assistant speak."""
    start = next((n for n, m in enumerate(messages) if m.role not in SYSTEM_ROLES), len(messages))
    searched = messages[start : start + 1] if traits.needs_user == "first" else messages
    if traits.needs_user != "never" and all(message.role != "user" for message in searched):
        messages.insert(start, NO_MESSAGE)
    ends_with_reply = bool(messages) and messages[-1].role == "assistant"
    if wants_reply and ends_with_reply and not traits.opens_turn_after_reply:
        messages.append(NO_MESSAGE)
    return messages


def _as_transcript(messages: list[Message], wants_reply: bool) -> list[Message]:
    prefill = messages[-1:] if messages[-1].role == "assistant" and not wants_reply else []
    lines = (f"{m.role}: {m.content}" for m in messages[: len(messages) - len(prefill)])
    return [Message(role="user", content=_joined(*lines)), *prefill]


def _joined(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
