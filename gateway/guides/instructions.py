"""A guide's two instructions: `Write` a forced token sequence, or `Generate` one from a set."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Write:
    """A guide's instruction when the grammar leaves no choice: these tokens come next, in order."""

    tokens: list[int]

    def mask(self, size: int) -> NDArray[np.bool_]:
        """A boolean mask over `size` token ids, in which only the first forced token is allowed."""
        return np.equal(np.arange(size), self.tokens[0])


@dataclass(frozen=True)
class Generate:
    """A guide's instruction when the grammar allows several tokens next, for the model to pick."""

    _bitmask: bytes = field(repr=False)

    def mask(self, size: int) -> NDArray[np.bool_]:
        """A boolean mask over `size` token ids, true for those that the grammar allows next.

        The ids with which a model pads its vocabulary are never allowed.
        """
        bits = np.unpackbits(np.frombuffer(self._bitmask, np.uint8), count=size, bitorder="little")
        return bits.view(np.bool_)

    @cached_property
    def legal_next_tokens(self) -> list[int]:
        """The token ids that may come next. Listed lazily, as they can be most of a vocabulary."""
        tokens: list[int] = np.flatnonzero(self.mask(8 * len(self._bitmask))).tolist()
        return tokens
