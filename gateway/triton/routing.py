"""Prefix-aware routing: sending each conversation to the replica that has its KV cache.

A conversation's key ranks the replicas, by rendezvous hashing. That needs no table, so workers and
pods agree without sharing anything, and a replica that joins or leaves moves only its own share.
"""

import hashlib
from collections.abc import Sequence

from gateway.triton.replica import Replica

# A replica is too busy for prefix routing if it has more streams than BUSY_FACTOR times the others'
# mean, plus BUSY_MARGIN. A few more streams cost far less than computing a long prompt again.
BUSY_FACTOR = 1.5
BUSY_MARGIN = 8


def replica_for(key: bytes, replicas: Sequence[Replica]) -> Replica:
    """The replica that a routing key ranks highest, of those not much busier than the others."""
    total, others = sum(replica.in_flight for replica in replicas), max(len(replicas) - 1, 1)

    def rank(replica: Replica) -> tuple[bool, bytes]:
        mean_of_others = (total - replica.in_flight) / others
        has_room = replica.in_flight <= BUSY_FACTOR * mean_of_others + BUSY_MARGIN
        return has_room, hashlib.sha256(key + replica.address.encode()).digest()

    return max(replicas, key=rank)
