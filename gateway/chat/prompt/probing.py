"""Learning a chat template's `Traits`, by rendering made-up conversations.

Each lesson has choices for some traits, the most faithful first, and conversations that depend on
them. It takes the first choice with which the template shows those conversations whole, and ends in
an open turn of the model's. If no choice does, the defaults stay.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from gateway.chat.prompt import losses
from gateway.chat.prompt.fitting import fit
from gateway.chat.prompt.history import in_order
from gateway.chat.prompt.traits import Traits
from gateway.chat.reply.parts import ToolCall
from gateway.chat.request import Message

Render = Callable[[Sequence[Message], Traits], str]  # It returns "" if the template raises.
Choice = dict[str, Any]  # Values for some of the traits.

TEXT, TOOL_NAME = "Probe", "probe"
CALL = ToolCall(
    TEXT, '{"key": "text", "number": 1, "zero": 0, "list": [{"key": "text"}]}', "call:1"
)
# The messages of the made-up conversations, by the words that stand for them in a lesson.
MESSAGES = {
    "system": Message(role="system", content=TEXT),
    "developer": Message(role="developer", content=TEXT),
    "user": Message(role="user", content=TEXT),
    "reply": Message(role="assistant", content=TEXT),
    "empty": Message(role="assistant"),
    "thought": Message(role="assistant", reasoning=TEXT),
    "call": Message(role="assistant", tool_calls=[CALL]),
    "result": Message(role="tool", content=TEXT, tool_call_id=CALL.id),
}
# What a prompt has if the template printed a list of parts, or printed arguments as Python does.
MANGLED = re.compile(r"""\{'key\d+': '[\d\w ]+', 'number|["']type["']: ?["'](text|thinking)["']""")
WORD = re.compile(r"[^\W\d]+")
YES_OR_NO = (True, False)


def learn_traits(source: str, render: Render, known: Traits) -> Traits:
    """`known` has the defaults, with the traits that no lesson changes."""
    prober = _Prober(render, known)
    for choices, conversations in _lessons(source, prober):
        candidates = (replace(prober.traits, **choice) for choice in choices)
        fitting = (t for t in candidates if all(prober.shows(words, t) for words in conversations))
        prober.traits = next(fitting, prober.traits)
    return prober.traits


def conversation(words: str) -> list[Message]:
    """A made-up conversation. Adjacent messages of the assistant's are merged into one."""
    return in_order([MESSAGES[word] for word in words.split()], wants_reply=True)


def _lessons(source: str, prober: "_Prober") -> Iterator[tuple[list[Choice], list[str]]]:
    """The lessons, in an order in which none depends on the traits of a later one."""
    yield _choices(content=["string", "parts"]), ["user", "user reply user"]
    yield _choices(takes_users_in_a_row=YES_OR_NO), ["user user"]
    yield _choices(takes_empty_reply=YES_OR_NO), ["user empty user"]
    yield _choices(opens_turn_after_reply=YES_OR_NO), ["user reply"]
    yield _choices(system=["separate", "merged", "user"]), ["system system user"]
    # Many templates repeat any role, so showing one does not prove that the model knows it.
    names_developer = "'developer'" in source or '"developer"' in source
    yield _choices(has_developer_role=[names_developer, False]), ["developer developer user"]

    call_forms = _choices(
        calls=["field", "text"],
        results=["tool", "named_tool", "user"],
        call_ids=["given", "short", "named"],
        arguments=["object", "json", "strings"],
        content_without_text=["", None],
    )
    yield call_forms, ["user call result", "user call result call result reply user"]
    yield _choices(takes_parallel_calls=YES_OR_NO), ["user call call result result"]
    yield _choices(takes_user_after_result=YES_OR_NO), ["user call result user reply user"]
    yield (
        _choices(needs_user=["never", "somewhere", "first"]),
        ["system", "reply user", "system reply user", "call result reply user"],
    )

    nearby = ["beside", "before"] if prober.separates_replies() else ["beside"]
    places, tags = [*nearby, "thought", "result"], prober.traits.reasoning_tags
    as_text = ["tags", "text"] if tags and not tags.has_channels else ["text"]
    yield (
        _choices(thoughts=["field", "part"], current_preamble=places)
        + _choices(current_preamble=places, thoughts=as_text),
        ["user thought call result thought reply call result reply call result"],
    )
    yield (
        _choices(earlier_preamble=[*nearby, "after"]),
        ["user thought reply call result reply call result reply user"],
    )
    yield (
        _choices(late_system=["system", "user", "result"]),
        ["system user system reply developer user", "user thought call result system"],
    )


def _choices(**options: Sequence[Any]) -> list[Choice]:
    """Every combination of these values of traits. The first trait changes most slowly."""
    return [dict(zip(options, values, strict=True)) for values in product(*options.values())]


class _Prober:
    """Tries conversations on one template. `traits` are those learnt so far."""

    def __init__(self, render: Render, traits: Traits) -> None:
        self._render, self.traits = render, traits

    def shows(self, words: str, traits: Traits) -> bool:
        fitted = fit(losses.labelled(conversation(words)), traits, wants_reply=True)
        prompt = self._render(fitted, traits)
        if not prompt or losses.first_loss(fitted, prompt):
            return False
        simplest = self._prompt("user", traits)
        is_mangled = len(MANGLED.findall(prompt)) > len(MANGLED.findall(simplest))
        if is_mangled or (TOOL_NAME in simplest and TOOL_NAME not in prompt):
            return False
        # The model's turn is open if the prompt ends as it does after a user's message. Some
        # families go on straight after a result, so it may also end where a reply's text would be.
        endings = _last_words(simplest)[-1:]
        if fitted[-1].role == "tool":
            endings += _last_words(self._prompt("user call result reply", traits))[-3:-2]
        return _last_words(prompt)[-1] in endings

    def separates_replies(self) -> bool:
        """Whether the template starts a turn of the model's for a reply that follows a reply."""
        fitted = losses.labelled([MESSAGES[word] for word in ("user", "reply", "reply", "user")])
        match _last_words(self._render(fitted, self.traits)):
            case [_, _, before_first, _, before_second, _, _, _, _]:
                return before_first == before_second
        return False

    def _prompt(self, words: str, traits: Traits) -> str:
        ordered = losses.labelled(conversation(words))
        return self._render(fit(ordered, traits, wants_reply=False), traits)


def _last_words(prompt: str) -> list[list[str]]:
    """The template's last word, if any, before each label of a prompt and before its end.

    A text has two labels, one at each end.
    """
    return [WORD.findall(text.replace(TEXT, ""))[-1:] for text in losses.LABEL.split(prompt)]
