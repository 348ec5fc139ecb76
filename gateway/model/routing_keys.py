"""The keys by which requests with a common prefix are sent to the same replica.

A key should stay the same while a conversation grows, and differ between conversations that share
only their system prompt. So it is a hash of everything before the model's first reply.
"""

import hashlib
from array import array
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from gateway.chat.request import Message
from gateway.request import Adapter

# A plain prompt with fewer than two end-of-turn tokens is keyed by this many first tokens. A
# shorter one has no key, since a cache would save it little.
PREFIX_TOKENS = 256


def of_text(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def with_adapter(key: bytes | None, adapter: Adapter | None) -> bytes | None:
    """Add the adapter to a key, because KV cache blocks are not shared between adapters."""
    return of_text(adapter.name) + (key or b"") if adapter else key


def of_chat(messages: Iterable[Message]) -> bytes:
    """The key of a chat: its messages up to the first reply that follows a user's."""
    digest, has_user = hashlib.sha256(), False
    for message in messages:
        if has_user and message.role == "assistant":
            break
        digest.update(message.content.encode(errors="surrogatepass"))
        has_user |= message.role == "user"
    return digest.digest()


def of_prompt(ids: Sequence[int], end_ids: Collection[int]) -> bytes | None:
    """The key of a plain prompt. If its client applied a chat template, its first two turns."""
    if len(ids) < PREFIX_TOKENS:
        return None
    turn_ends: list[int] = []
    for end_id in end_ids:
        with suppress(ValueError):
            turn_ends.append(first := ids.index(end_id))
            turn_ends.append(ids.index(end_id, first + 1))
    end = sorted(turn_ends)[1] if len(turn_ends) > 1 else PREFIX_TOKENS
    return hashlib.sha256(array("i", ids[:end])).digest()
