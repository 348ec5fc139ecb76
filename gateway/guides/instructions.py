"""A guide's two instructions: `Write` a forced token sequence, or `Generate` one from a set."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Write:
    """The grammar leaves no choice: these tokens come next, in this order."""

    tokens: list[int]

    def mask(self, size: int) -> NDArray[np.bool_]:
        """A boolean mask over `size` token ids, in which only the first forced token is allowed."""
        return np.equal(np.arange(size), self.tokens[0])


@dataclass(frozen=True)
class Generate:
    """The model chooses one of the legal tokens."""

    _bitmask: bytes = field(repr=False)

    def mask(self, size: int) -> NDArray[np.bool_]:
        """A boolean mask of the allowed ids among `size`. Vocabulary padding is never allowed."""
        bits = np.unpackbits(np.frombuffer(self._bitmask, np.uint8), count=size, bitorder="little")
        return bits.view(np.bool_)

    @cached_property
    def legal_next_tokens(self) -> list[int]:
        """The allowed token ids. Built only on demand, since it can be most of the vocabulary."""
        tokens: list[int] = np.flatnonzero(self.mask(8 * len(self._bitmask))).tolist()
        return tokens
