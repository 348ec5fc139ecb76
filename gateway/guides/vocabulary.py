"""A transformers tokenizer, as llguidance needs it."""

from typing import Any
from weakref import WeakKeyDictionary

from llguidance import LLTokenizer, TokenizerWrapper

from gateway.tokenizer.encoders import encoder_from, for_mid_text
from gateway.tokenizer.pieces import piece_table, special_tokens

_built: WeakKeyDictionary[Any, LLTokenizer] = WeakKeyDictionary()


def vocabulary_of(tokenizer: Any) -> LLTokenizer:
    """It takes about a second, once for each tokenizer."""
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
        raise TypeError(
            "A guide needs a transformers tokenizer with an EOS, as from AutoTokenizer."
        )
    if tokenizer not in _built:
        _built[tokenizer] = LLTokenizer(TokenizerWrapper(_Pieces(tokenizer)))
    return _built[tokenizer]


class _Pieces:
    """Ours and not llguidance's own reading, which writes forced text as special tokens."""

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
