"""One interface to both major versions of the tokenizers library.

1.x encodes dozens of times as fast, with the same ids. transformers still needs 0.x.
"""

import json
from array import array
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, Self

import numpy as np
import tokenizers

IS_VERSION_1 = not tokenizers.__version__.startswith("0.")
TOKEN_FLAGS = ("special", "lstrip", "rstrip", "normalized", "single_word")

if IS_VERSION_1:
    # By default it spreads a long text over every core, which takes half as much CPU again.
    tokenizers.set_max_threads(1)


class Encoder:
    """A tokenizer.json, ready to encode and decode. Threads may share one."""

    def __init__(
        self, spec: str, listed_tokens: Mapping[str, Any] = {}, *, special_as_text: bool = False
    ) -> None:
        """`spec` is tokenizer.json's text, and `listed_tokens` tokenizer_config.json's by id.

        With `special_as_text`, text that spells a special token is encoded as ordinary tokens.
        """
        self._special_as_text = special_as_text
        # tokenizers 1.x encodes with an object compiled from the editable one; 0.x has one object.
        self._editable: Any = tokenizers.Tokenizer.from_str(spec)
        self._compiled = self._compile()
        if unknown := self._unknown_tokens(listed_tokens):
            self._editable.add_tokens(unknown)
            self._compiled = self._compile()
        compiled = self._compiled
        added = compiled.added_tokens if IS_VERSION_1 else compiled.get_added_tokens_decoder()
        # The added tokens by id, special or not. Each is matched whole before the rest of a text.
        self.added_tokens: dict[int, str] = {i: token.content for i, token in added.items()}
        self.special_ids = frozenset(i for i, token in added.items() if token.special)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> "array[int]":
        """A text's token ids. The GIL is released meanwhile, so other streams keep running."""
        if IS_VERSION_1:
            encoding = self._compiled.encode(
                text,
                add_special_tokens=add_special_tokens,
                encode_special_tokens=self._special_as_text,
            )
            return array("i", np.from_dlpack(encoding.ids_dlpack).astype(np.intc).tobytes())
        # In tokenizers 0.x, only the batch methods release the GIL.
        [encoding] = self._compiled.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return array("i", encoding.ids)

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """The text of each sequence of ids, special tokens included."""
        if IS_VERSION_1:
            return [self._compiled.decode(ids, skip_special_tokens=False) for ids in sequences]
        return list(self._compiled.decode_batch(sequences, skip_special_tokens=False))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._compiled.get_vocab(with_added_tokens=True))

    def id_of(self, token: str) -> int | None:
        token_id: int | None = self._compiled.token_to_id(token)
        return token_id

    def stage(self, name: str) -> Any:
        """The JSON of a tokenizer stage, such as the normalizer or decoder. None if it has none."""
        if (stage := getattr(self._editable, name, None)) is None:
            return None
        # Serialize the stage in an empty tokenizer, because the real one is megabytes of JSON.
        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        setattr(empty, name, stage)
        return json.loads(empty.to_str())[name]

    def with_stages(self, stages: Mapping[str, Any]) -> Self:
        spec = json.dumps(json.loads(self._editable.to_str()) | dict(stages))
        return type(self)(spec, special_as_text=self._special_as_text)

    def _compile(self) -> Any:
        # tokenizer.json may have truncation or padding turned on, which must not apply to prompts.
        editable = self._editable
        if IS_VERSION_1:
            editable.truncation = editable.padding = None
            return editable.compile()
        editable.no_truncation()
        editable.no_padding()
        editable.encode_special_tokens = self._special_as_text
        return editable

    def _unknown_tokens(self, listed: Mapping[str, Any]) -> list[tokenizers.AddedToken]:
        """The tokens that only tokenizer_config.json lists, which transformers adds too."""
        tokens: list[tokenizers.AddedToken] = []
        # tokenizers gives an added token the next free id, so stop at a gap in the listed ids.
        for token_id in count(self._compiled.get_vocab_size()):
            token = listed.get(str(token_id))
            if not token or self.id_of(token["content"]) is not None:
                break
            flags = {flag: bool(token[flag]) for flag in TOKEN_FLAGS if flag in token}
            tokens.append(tokenizers.AddedToken(token["content"], **flags))
        return tokens
