"""Converting a transformers tokenizer into llguidance's vocabulary."""

from typing import Any
from weakref import WeakKeyDictionary

from llguidance import LLTokenizer, TokenizerWrapper

from gateway.tokenizer.encoder import Encoder
from gateway.tokenizer.loading import for_mid_text
from gateway.tokenizer.pieces import piece_table

_built: WeakKeyDictionary[Any, LLTokenizer] = WeakKeyDictionary()


def vocabulary_of(tokenizer: Any) -> LLTokenizer:
    """Build llguidance's vocabulary for a tokenizer. It is cached, as building takes a second."""
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
        raise TypeError(
            "A guide needs a transformers tokenizer with an EOS, as from AutoTokenizer."
        )
    if tokenizer not in _built:
        _built[tokenizer] = LLTokenizer(TokenizerWrapper(_Pieces(tokenizer)))
    return _built[tokenizer]


class _Pieces:
    """The tokenizer interface that llguidance wraps, backed by the gateway's token table.

    llguidance's own adapter would encode forced text such as "</s>" as a special token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any) -> None:
        spec = tokenizer.backend_tokenizer.to_str()
        self._encoder = for_mid_text(Encoder(spec, special_as_text=True))
        self.eos_token_id: int = tokenizer.eos_token_id
        self.tokens = piece_table(self._encoder)
        self.special_token_ids = [*sorted(self._encoder.special_ids), self.eos_token_id]

    def __call__(self, text: str) -> list[int]:
        return self._encoder.encode(text).tolist()
