"""What a guide says about the next token. A Write is a sequence, and a Generate is a set."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Write:
    """The grammar leaves no choice: these tokens come next, in this order."""

    tokens: list[int]

    def mask(self, size: int) -> NDArray[np.bool_]:
        """Which of `size` ids may come next: the first token alone."""
        return np.equal(np.arange(size), self.tokens[0])


@dataclass(frozen=True)
class Generate:
    """The model chooses one of the legal tokens."""

    _bitmask: bytes = field(repr=False)

    def mask(self, size: int) -> NDArray[np.bool_]:
        """Which of `size` ids may come next. Those of a padded vocabulary never may."""
        bits = np.unpackbits(np.frombuffer(self._bitmask, np.uint8), count=size, bitorder="little")
        return bits.view(np.bool_)

    @cached_property
    def legal_next_tokens(self) -> list[int]:
        """It can be most of the vocabulary, so it is built only when asked for."""
        tokens: list[int] = np.flatnonzero(self.mask(8 * len(self._bitmask))).tolist()
        return tokens
