import torch

from gateway.cpu.model_runner import KvCache
from gateway.cpu.prefix_cache import PrefixCache

BYTES_PER_TOKEN = 8


def keep(prefixes, ids):
    cache = KvCache()
    cache.extend(0, torch.zeros(2, 1, len(ids), 1))
    cache.length = len(ids)
    prefixes.keep(ids, cache)


def known(prefixes, ids):
    return prefixes.longest_match([*ids, -1]).length


def test_the_least_recently_used_prefix_goes_once_memory_is_full():
    prefixes = PrefixCache(20 * BYTES_PER_TOKEN, tokens_per_block=4)
    keep(prefixes, [1] * 9)
    keep(prefixes, [2] * 8)
    assert known(prefixes, [1] * 9) == 8
    keep(prefixes, [3] * 8)
    assert [known(prefixes, [n] * 8) for n in (1, 2, 3)] == [8, 0, 8]
    keep(prefixes, [4] * 99)
    assert (known(prefixes, [4] * 99), prefixes.size_in_bytes) == (20, 20 * BYTES_PER_TOKEN)


def test_a_conversation_is_stored_once_however_many_turns_it_has():
    prefixes = PrefixCache(10**6, tokens_per_block=4)
    for length in 8, 16, 12:
        keep(prefixes, list(range(length)))
    assert prefixes.size_in_bytes == 16 * BYTES_PER_TOKEN
