"""Choosing a model's tool format, and finding the turn markers of its chat template."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from gateway.chat.families import TOOL_PARSERS
from gateway.chat.learning.calls import WriteCalls, learn_formats
from gateway.chat.learning.reading_back import IDLE, reads_back
from gateway.chat.learning.reasoning import ANSWER, USER
from gateway.chat.learning.replies import TemplateReplies
from gateway.chat.prompt.template import PROBE_TOOL, ChatTemplate
from gateway.chat.reply.tool_format import ToolFormat
from gateway.chat.request import Message

REPLY = Message(role="assistant", content=ANSWER)
# A word that a prompt tells the model to put before its calls, as in `functools[{"name": …}]`.
ASKED_OPENER = re.compile(r'(?<=\s)\w+\[(?=\{"name": *[^"\s])')


class ToolFormats:
    """Finds the formats that read a model's calls, as its own files show them."""

    def __init__(
        self, template: ChatTemplate, replies: TemplateReplies, skipped: Collection[str]
    ) -> None:
        """`skipped` has the spellings of the tokenizer's special tokens."""
        self._tags, self._skipped = template.reasoning_tags, skipped
        self._prompt = template.try_render([USER], tools=[PROBE_TOOL])
        self._writers: list[WriteCalls] = [replies.calls] if replies.calls([IDLE]) else []
        # A guess from a hint in the template's source is only for one that writes no calls.
        described = template.call_template
        if described and (described is template.response_template or not self._writers):
            self._writers.append(described.write_calls)

    @property
    def has_examples(self) -> bool:
        return bool(self._writers)

    def best(self) -> ToolFormat | None:
        """The format to use. If the model's files disagree, its `response_template` wins."""
        if self._tags and self._tags.has_channels:
            return next(f for f in TOOL_PARSERS.values() if f.required_tags == self._tags)
        for writers in (self._writers, self._writers[1:], self._writers[:1]):
            for candidate in self._candidates(writers):
                if all(reads_back(candidate, write, self._skipped) for write in writers):
                    return self._with_asked_opener(candidate)
        return None

    def fits(self, tool_format: ToolFormat) -> bool:
        is_read = (reads_back(tool_format, write, self._skipped) for write in self._writers)
        return tool_format == self.best() or any(is_read)

    def _with_asked_opener(self, found: ToolFormat) -> ToolFormat:
        """Phi-4-mini's template asks the model for an opener, but writes past calls without it."""
        asked = ASKED_OPENER.findall(self._prompt) if found.bare_start == "{" else []
        return replace(found, openers=(*found.openers, *asked[:1]))

    def _candidates(self, writers: list[WriteCalls]) -> Iterator[ToolFormat]:
        # A named format comes first, because it also knows forms that the template does not show.
        yield from TOOL_PARSERS.values() if writers else ()
        for write in writers:
            yield from learn_formats(write)


def lists_tools(template: ChatTemplate) -> bool:
    return PROBE_TOOL["function"]["name"] in template.try_render([USER], tools=[PROBE_TOOL])


def plain_chat(template: ChatTemplate) -> str:
    """A rendered conversation with no tools, which shows the template's turn markers."""
    chat, system = [USER, REPLY, USER], Message(role="system", content="A")
    return template.try_render(chat) + template.try_render([system, *chat])


def after_reply(template: ChatTemplate) -> str:
    """The end-of-turn text that the chat template writes after the assistant's last message."""
    rendered = template.try_render([USER, REPLY], add_generation_prompt=False)
    return rendered.partition(ANSWER)[2].strip()
