"""Learning the tags between which a model writes its reasoning."""

import re
from collections.abc import Callable
from typing import Any

from gateway.chat.families import REASONING_PARSERS
from gateway.chat.learning import markup
from gateway.chat.reply.parts import ToolCall
from gateway.chat.request import Message
from gateway.request import ReasoningTags

QUESTION, THOUGHT, ANSWER = "ProbeQuestion", "ProbeThought", "ProbeAnswer"
USER, CALL = Message(role="user", content=QUESTION), ToolCall(ANSWER, "{}", "probecall")
REPLY = Message(role="assistant", content=ANSWER, reasoning=THOUGHT)
LOOP = [
    Message(role="assistant", reasoning=THOUGHT, tool_calls=[CALL]),
    Message(role="tool", content="Done", tool_call_id=CALL.id),
]

# Renders messages with thinking on or off, and with these template variables.
Render = Callable[..., str]


def learn_tags(source: str, render: Render) -> ReasoningTags | None:
    """The tags that a chat template writes around a thought, or at the end of a prompt."""

    def after_question(messages: list[Message], is_on: bool = True, **variables: Any) -> str:
        return render([USER, *messages], is_on, **variables).partition(QUESTION)[2]

    prompts = [after_question([], is_on) for is_on in (True, False)]
    replies = [after_question([REPLY], add_generation_prompt=False), after_question(LOOP)]
    shown = "".join([render([USER], True), *prompts, *replies])
    if known := next((tags for tags in REASONING_PARSERS.values() if tags.open in shown), None):
        return known
    earlier = after_question([Message(role="assistant", content=ANSWER), USER])
    with_thought = [
        reply for reply in replies if re.search(f"{THOUGHT}.*{ANSWER}", reply, re.DOTALL)
    ]
    if with_thought:
        return _around_thought(with_thought, prompts[0], earlier.partition(ANSWER)[0])
    return _ending_prompt(source, prompts, earlier.partition(ANSWER)[2])


def tags_for(opening: str, closing: str, after_close: str = "") -> ReasoningTags:
    """These tags, or the named ones that open alike, which may know more of their family."""
    known = (tags for tags in REASONING_PARSERS.values() if tags.open.strip() == opening.strip())
    return next(known, ReasoningTags(opening, closing, after_close))


def _around_thought(replies: list[str], prompt: str, before_answer: str) -> ReasoningTags | None:
    """`before_answer` is the markup before an earlier answer, which had no thought."""
    before = replies[0].partition(THOUGHT)[0]
    afters = [reply.partition(THOUGHT)[2].partition(ANSWER)[0] for reply in replies]
    closings = markup.pieces(markup.common_prefix(*afters)) or markup.pieces(afters[0])
    if not closings or markup.after(prompt, before) is None:
        return None
    header = markup.common_prefix(before, before_answer)
    if before[len(header) :][:1].isalpha():  # The tag's first token also starts the answer's.
        header = re.sub(f"(?:{markup.TAG})$", "", header)
    opening = before.removeprefix(header).strip()
    if not opening and closings[0] in before_answer:  # Every reply has the tags, even if empty.
        opening = "".join(markup.pieces(before)[-1:])
    if not re.search(r"\W", opening):  # A bare word could well start an answer.
        return None
    rest = markup.common_prefix(*afters).partition(closings[0])[2]
    return tags_for(opening, closings[0], rest if len(afters) > 1 or not rest.strip() else "")


def _ending_prompt(source: str, prompts: list[str], after_answer: str) -> ReasoningTags | None:
    """For a template that never shows a thought: a last tag whose end tag it names elsewhere."""
    ends = (re.search(rf"(?:(?:{markup.TAG})\s*)*$", prompt) for prompt in prompts)
    for tag in (tag for end in ends if end for tag in re.findall(markup.TAG, end[0])):
        closing = f"{tag[0]}/{tag[1:]}"
        if closing in source and closing not in after_answer:
            return ReasoningTags(tag, closing)
    return None
