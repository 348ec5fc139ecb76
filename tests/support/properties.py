"""How many examples the property tests draw, and from what seed.

They are seeded and quick, unless PROPERTY_FACTOR is set, as by `make test-properties`. They then
draw that many times more examples, from fresh seeds.
"""

import os
import secrets

from hypothesis import settings

IS_FRESH = "PROPERTY_FACTOR" in os.environ
FACTOR = int(os.environ.get("PROPERTY_FACTOR", 1))
SEED = secrets.randbits(32) if IS_FRESH else 0  # For the tests that do not use Hypothesis.

settings.register_profile(
    "ours", derandomize=not IS_FRESH, max_examples=100 * FACTOR, database=None, deadline=None
)
settings.load_profile("ours")


def examples(count):
    return settings(max_examples=count * FACTOR)
