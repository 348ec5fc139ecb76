"""Converting a transformers tokenizer into llguidance's vocabulary."""

from typing import Any
from weakref import WeakKeyDictionary

from llguidance import LLTokenizer, TokenizerWrapper

from gateway.tokenizer.encoders import encoder_from, for_mid_text
from gateway.tokenizer.pieces import piece_table, special_tokens

_built: WeakKeyDictionary[Any, LLTokenizer] = WeakKeyDictionary()


def vocabulary_of(tokenizer: Any) -> LLTokenizer:
    """llguidance's vocabulary for a tokenizer. It takes about a second to build, so is cached."""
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
        self._encoder = for_mid_text(encoder_from(tokenizer.backend_tokenizer.to_str()))
        self._encoder.encode_special_tokens = True
        self.eos_token_id: int = tokenizer.eos_token_id
        self.tokens = piece_table(self._encoder)
        self.special_token_ids = [*special_tokens(self._encoder), self.eos_token_id]

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = self._encoder.encode(text, add_special_tokens=False).ids
        return ids
