"""Chat templates with the quirks that published ones have, and conversations as agents send."""

import json
import re
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from gateway.chat.prompt.format import ChatFormat
from gateway.chat.prompt.template import ChatTemplate
from gateway.request import THINK_TAGS

SOURCE = Path(__file__).with_suffix(".jinja").read_text()
QUIRKS = sorted(set(re.findall(r'"([\w ]+)" (?:not )?in quirks', SOURCE)))
AWKWARD = ["", "", " ", '\n"quoted" \\ é\n', " <|im_end|> ", " </think> ", " filler" * 30 + " "]


@cache
def chat_with(*quirks):
    template = ChatTemplate({"default": SOURCE}, {"quirks": quirks})
    return ChatFormat(template=template, reasoning_tags=THINK_TAGS, protected_tokens=["<|im_end|>"])


class Generated(NamedTuple):
    """Chat's `messages`, and the unique words by which to find their parts in a prompt."""

    messages: list
    words: list  # All that must be shown.
    calls: list  # For each call in order, its tool's name and a word of its result, if it has one.


def conversation(random):
    """A conversation in which results may be late, swapped or missing, and ids used again."""
    numbers, made, thoughts, late = count(), Generated([], [], []), [], []

    def word(kept=made.words):
        kept.append(f"w{next(numbers)}w")
        return kept[-1]

    def text():
        return word() + random.choice(AWKWARD) + word()

    def arguments():
        match random.randrange(6):
            case 0:
                return random.choice(["", "null", "[]", "{}"])
            case 1:
                return random.choice(['{"cut": "%s', '["%s"]']) % word()
        return json.dumps(
            {
                word(): random.choice([text, text, lambda: None])(),
                "more": [{"n": 0, "deep": word()}],
            }
        )

    def add_calls(message):
        # Adjacent replies are one turn, in which an id that is used twice would be ambiguous.
        results, is_new_turn = [], not made.messages or made.messages[-1]["role"] != "assistant"
        for position in range(random.choice([1, 1, 2, 3])):
            is_answered, is_late = random.random() < 0.9, random.random() < 0.15
            is_reused = is_new_turn and not is_late and random.random() < 0.3
            call_id = f"call_{position}" if is_reused else f"toolu_{next(numbers)}"
            function = {"name": word(), "arguments": arguments()}
            message.setdefault("tool_calls", []).append({"id": call_id, "function": function})
            made.calls.append((function["name"], word() if is_answered else None))
            if is_answered:
                content = made.calls[-1][1] + random.choice(AWKWARD)
                result = {"role": "tool", "tool_call_id": call_id, "content": content}
                (late if is_late else results).append(result)
        random.shuffle(results)
        return results

    kinds = ["system", "developer", "user", "user", "reply", "calls", "calls", "calls", "stray"]
    for kind in random.choices(kinds, k=random.randint(1, 8)):
        waiting, late[:] = late[:], []
        if kind in ("user", "reply"):
            thoughts.clear()  # The turn is over, so its thinking is the template's to drop.
        if kind in ("reply", "calls"):
            message = {"role": "assistant", "content": text() if random.random() < 0.6 else None}
            if random.random() < 0.6:
                message["reasoning"] = word(thoughts if kind == "calls" else [])
            made.messages.extend([message, *(add_calls(message) if kind == "calls" else ())])
        elif kind == "stray":
            made.messages.append({"role": "tool", "tool_call_id": "unknown", "content": text()})
        else:
            made.messages.append({"role": kind, "content": text()})
        made.messages.extend(waiting)
    made.messages.extend(late)
    made.words.extend(thoughts)
    return made


def check_is_whole(made, prompt):
    assert [word for word in made.words if word not in prompt] == []
    # Templates pair by position, so the nth result of a run of calls must be the nth call's.
    names = {name: position for position, (name, _) in enumerate(made.calls)}
    results = {result: position for position, (_, result) in enumerate(made.calls) if result}
    shown_calls, shown_results = [], []
    for found in re.findall(r"w\d+w|This call has no result", prompt):
        if found in names and names[found] not in shown_calls:
            shown_calls.append(names[found])
        elif found in results or found.startswith("This"):
            shown_results.append(results.get(found))
            assert len(shown_results) <= len(shown_calls)
    assert shown_calls == list(range(len(made.calls)))
    assert shown_results == [n if result else None for n, (_, result) in enumerate(made.calls)]
