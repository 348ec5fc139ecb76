"""Keeping a request's text from becoming special tokens, which only the template may write."""

import secrets
from collections.abc import Collection
from typing import Any

from gateway.request import ReasoningTags
from gateway.tokenizer.escaping import Spellings

# Random digits that stand in for `BREAK`, the mark inside an escaped special token, while a chat
# template renders. A template that prints a list or ASCII JSON would spell out `BREAK` as an escape
# sequence, which the model would read and copy.
BREAK_IN_TEMPLATE = str(secrets.randbits(128))


class UserText:
    """Escapes the special tokens in the strings that a request passes to the chat template."""

    def __init__(self, tokens: Collection[str], tags: ReasoningTags | None) -> None:
        self.protected = Spellings(tokens)
        # Reasoning tags in assistant messages stay unescaped: templates and prefills rely on them.
        own = tags.open + tags.close if tags and not tags.has_channels else ""
        self._in_replies = Spellings(token for token in tokens if token not in own)

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value, with the special tokens in every string and key escaped."""
        if isinstance(value, str):
            return self.protected.escape(value, BREAK_IN_TEMPLATE)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.escape, value))
        return value

    def escape_message(self, message: dict[str, Any]) -> dict[str, Any]:
        spellings = self._in_replies if message["role"] == "assistant" else self.protected
        escaped: dict[str, Any] = self.escape(message | {"content": ""})
        return escaped | {"content": spellings.escape(message["content"], BREAK_IN_TEMPLATE)}
