"""The KV caches of finished requests, kept for later prompts that start with the same tokens."""

from collections.abc import Sequence
from os.path import commonprefix

from gateway.cpu.lora import LoadedAdapter
from gateway.cpu.model_runner import KvCache


class PrefixCache:
    """Keeps KV caches within a size in bytes, and drops the least recently used first.

    Each is a full copy, cut to whole blocks, so a shared system prompt is stored once per chat.
    """

    def __init__(self, max_bytes: int, tokens_per_block: int) -> None:
        self._max_bytes, self._block = max_bytes, tokens_per_block
        self._caches: dict[tuple[int, ...], KvCache] = {}  # KV caches, least recently used first.

    @property
    def size_in_bytes(self) -> int:
        return sum(cache.size_in_bytes for cache in self._caches.values())

    def longest_match(self, prompt: Sequence[int], adapter: LoadedAdapter | None = None) -> KvCache:
        """A new KV cache that holds the longest cached prefix of a prompt, for this LoRA adapter.

        The prompt's last token is always left out, because the engine needs its logits.
        """
        wanted = _key(adapter, prompt[:-1])
        matches = {key: len(commonprefix([key, wanted])) - 1 for key in self._caches}  # noqa: RUF071
        best = max(matches, key=matches.__getitem__, default=())
        if (length := self._in_whole_blocks(matches.get(best, 0))) <= 0:
            return KvCache(adapter)
        self._caches[best] = self._caches.pop(best)
        return self._caches[best].first(length, adapter)

    def keep(self, ids: Sequence[int], cache: KvCache) -> None:
        """Keep a copy of a finished sequence's KV cache, cut to the size limit if necessary."""
        if not cache.length:
            return
        fitting = self._max_bytes * cache.length // cache.size_in_bytes
        if not (length := self._in_whole_blocks(min(cache.length, fitting))):
            return
        new = _key(cache.adapter, ids[:length])
        if any(kept[: len(new)] == new for kept in self._caches):
            return
        # Drop cache entries that are a prefix of the new one, such as a chat's earlier turns.
        self._caches = {kept: c for kept, c in self._caches.items() if new[: len(kept)] != kept}
        self._caches[new] = cache.first(length)
        while self.size_in_bytes > self._max_bytes:
            del self._caches[next(iter(self._caches))]

    def _in_whole_blocks(self, tokens: int) -> int:
        return tokens - tokens % self._block


def _key(adapter: LoadedAdapter | None, ids: Sequence[int]) -> tuple[int, ...]:
    """A prefix cache key: the LoRA's id and then the token ids, so that LoRAs share no prefix."""
    return (adapter.task_id if adapter else -1, *ids)
