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

# A prompt's routing key is a hash of this many leading tokens, unless it has two end-of-turn
# tokens. A shorter prompt gets no key, since a KV cache hit would save it little.
PREFIX_TOKENS = 256


def of_text(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def with_adapter(key: bytes | None, adapter: Adapter | None) -> bytes | None:
    """Add the LoRA adapter to a routing key, because adapters do not share KV cache blocks."""
    return of_text(adapter.name) + (key or b"") if adapter else key


def of_chat(messages: Iterable[Message]) -> bytes:
    """A chat's routing key: a hash of its messages before the first reply to a user."""
    digest, has_user = hashlib.sha256(), False
    for message in messages:
        if has_user and message.role == "assistant":
            break
        digest.update(message.content.encode(errors="surrogatepass"))
        has_user |= message.role == "user"
    return digest.digest()


def of_prompt(ids: Sequence[int], end_ids: Collection[int]) -> bytes | None:
    """A plain prompt's routing key: a hash of its first two chat turns, or of its first tokens."""
    if len(ids) < PREFIX_TOKENS:
        return None
    turn_ends: list[int] = []
    for end_id in end_ids:
        with suppress(ValueError):
            turn_ends.append(first := ids.index(end_id))
            turn_ends.append(ids.index(end_id, first + 1))
    end = sorted(turn_ends)[1] if len(turn_ends) > 1 else PREFIX_TOKENS
    return hashlib.sha256(array("i", ids[:end])).digest()
