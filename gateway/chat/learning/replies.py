"""What a model writes for a reply, cut out of what its chat template writes for that message."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import takewhile

from gateway.chat.learning import markup
from gateway.chat.learning.reasoning import ANSWER, QUESTION, USER
from gateway.chat.prompt.template import PROBE_TOOL, ChatTemplate
from gateway.chat.reply.parts import ToolCall
from gateway.chat.reply.tool_format import Framing
from gateway.chat.request import Message


class TemplateReplies:
    """A chat template's replies, without the prompt before them or the end of the model's turn."""

    def __init__(self, template: ChatTemplate, end_tokens: Collection[str]) -> None:
        """`end_tokens` are the spellings of the tokens at which the model's generation ends."""
        self._template, self._end_tokens = template, end_tokens
        self._prompt = self._without_tags(self._render(add_generation_prompt=True))
        answer = self._render(Message(role="assistant", content=ANSWER))
        lead, _, self._answer_tail = answer.partition(ANSWER)
        self._answer_lead = self._without_tags(lead)

    def calls(self, calls: Sequence[ToolCall]) -> str:
        """A reply with only these calls. Empty if the template cannot write them in one message."""
        traits = self._template.traits.get(True)
        if not traits or (len(calls) > 1 and not traits.takes_parallel_calls):
            return ""
        lead, name, rest = self._lead_and_rest(calls)
        for framing in (*self.framing.starts, *self.framing.ends):
            lead = lead.lstrip().removeprefix(framing)
        for piece in reversed(markup.pieces(self._answer_tail)):
            rest = rest.rstrip().removesuffix(piece)
        for token in self._end_tokens:
            rest = rest.partition(token)[0]
        return lead + name + rest if name else ""

    @cached_property
    def framing(self) -> Framing:
        """The markup around an answer's text, for a family that writes some."""
        starts = markup.pieces(lead := markup.after(self._prompt, self._answer_lead) or "")
        if starts and starts[-1][-1].isalnum():  # Keep the space that ends a word, as in "all\n".
            starts[-1] += lead[len(lead.rstrip()) :]
        call = ToolCall(ANSWER, "{}")
        before_call = self._lead_and_rest([call])[0]
        tags, ends = self._template.reasoning_tags, markup.pieces(self._answer_tail)
        if tags and not tags.has_channels:
            starts = markup.pieces(tags.after_close) + starts
        if (tags and tags.has_channels) or not (starts or (ends and ends[0] in before_call)):
            return self._framing_in_instructions()
        ends = list(takewhile(lambda piece: piece not in self._end_tokens, ends))
        return Framing(tuple(dict.fromkeys(starts)), tuple(dict.fromkeys(ends)))

    def _framing_in_instructions(self) -> Framing:
        """Tags that a prompt names in the same sentence as the reasoning's, as Granite 3.3's does:
        "Write your thoughts between <think></think> and … between <response></response>".
        """
        if not (tags := self._template.reasoning_tags):
            return Framing()
        prompt = self._template.try_render([USER], **self._template.thinking.set_to(True))
        found = re.search(rf"{re.escape(tags.open + tags.close)}[\w ,]+(<(\w+)>)(</\2>)", prompt)
        return Framing((found[1],), (found[3],)) if found else Framing()

    def _lead_and_rest(self, calls: Sequence[ToolCall]) -> tuple[str, str, str]:
        """A reply's markup before its first tool's name, that name, and all after it."""
        text = self._render(Message(role="assistant", tool_calls=calls))
        lead, name, rest = text.partition(calls[0].name)
        lead = self._without_tags(lead)
        own = markup.after(self._prompt, lead)
        if own is None:  # The prompt ends otherwise than a past reply starts.
            own = lead.removeprefix(markup.common_prefix(lead, self._answer_lead))
        return own if name else "", name, rest

    def _without_tags(self, text: str) -> str:
        """Markup without any empty reasoning, which a model writes apart from its reply."""
        tags = self._template.reasoning_tags
        if not tags or tags.has_channels:
            return text
        return re.sub(f"{re.escape(tags.open.strip())}|{re.escape(tags.close)}", "", text)

    def _render(self, *reply: Message, add_generation_prompt: bool = False) -> str:
        template = self._template
        variables = {"tools": [PROBE_TOOL], **template.thinking.set_to(True)}
        text = template.try_render(
            [USER, *reply], add_generation_prompt=add_generation_prompt, **variables
        )
        return text.partition(QUESTION)[2]
