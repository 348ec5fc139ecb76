"""Keeping a request's text from becoming special tokens, which only the template may write."""

import re
import secrets
from collections.abc import Collection
from typing import Any

from gateway.chat.request import Message
from gateway.request import ReasoningTags
from gateway.tokenizer.escaping import Spellings

# Random digits that stand in for `BREAK`, the mark inside an escaped special token, while a chat
# template renders. A template that prints a list or ASCII JSON would spell out `BREAK` as an escape
# sequence, which the model would read and copy.
BREAK_IN_TEMPLATE = str(secrets.randbits(128))
# The opposite: digits that keep the gateway's own markup in a message from being escaped.
JOINT = str(secrets.randbits(128))


def exempted(markup: str) -> str:
    """The gateway's own markup, which `UserText` then leaves alone. Remove `JOINT` afterwards."""
    return re.sub(r"(?<=[<\[])", JOINT, markup)


class UserText:
    """Escapes the special tokens in the strings that a request passes to the chat template."""

    def __init__(
        self, tokens: Collection[str], tags: ReasoningTags | None, *, splits_reasoning: bool = False
    ) -> None:
        """`splits_reasoning` says that the gateway's replies have their reasoning in a field."""
        own = (tags.open.strip(), tags.close) if tags and not tags.has_channels else ()
        self.protected = Spellings(tokens)
        self._tags: tuple[str, ...] = own
        self._except_tags = Spellings(token for token in tokens if token not in "".join(own))
        self._in_answers = self._except_tags
        if splits_reasoning and tokens:
            self._in_answers = Spellings([*tokens, *own])

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value, with the special tokens in every string and key escaped."""
        if isinstance(value, str):
            return self.protected.escape(value, BREAK_IN_TEMPLATE)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.escape, value))
        return value

    def escape_content(self, message: Message) -> str:
        """A message's text, escaped except for the tags of any reasoning that it holds.

        An answer that only mentions a tag has it escaped, or the template would drop all before it.
        """
        text, reasoning = message.content, ""
        if message.role != "assistant":
            return self.protected.escape(text, BREAK_IN_TEMPLATE)
        if message.is_current and not message.tool_calls:  # A prefill.
            text, reasoning = "", text
        elif text.lstrip().startswith(self._tags[:1]):
            thought, closing, text = text.partition(self._tags[1])
            reasoning = thought + closing
        escaped = self._except_tags.escape(reasoning, BREAK_IN_TEMPLATE) if reasoning else ""
        return escaped + self._in_answers.escape(text, BREAK_IN_TEMPLATE)
