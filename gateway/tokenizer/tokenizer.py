"""The `Tokenizer` class: encoding prompts and stops, and the bytes of each token id."""

from array import array
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import chain, groupby, takewhile
from operator import eq
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self, TypeVar

from gateway.errors import SetupError
from gateway.request import Side, Truncation
from gateway.tokenizer.escaping import BREAK, Spellings
from gateway.tokenizer.files import (
    TOKENIZER_FILES,
    model_folder,
    read_json_if_present,
    tokenizer_config,
)
from gateway.tokenizer.loading import for_mid_text, load_encoder
from gateway.tokenizer.offsets import Span, character_spans
from gateway.tokenizer.pieces import piece_table, table_error

Tokens = TypeVar("Tokens", list[Any], "array[int]")

SLICE_CHARS = 16_384
# An upper bound on how many extra tokens a text gains by being cut in two. Only the tokens next to
# the cut can change.
TOKENS_ADDED_BY_A_CUT = 16
MAX_CHARS_PER_TOKEN = 6  # A generous ratio: prose and code average 3 to 5 characters a token.


class Tokenizer:
    """A model's tokenizer, with its BOS and EOS ids. Streams and threads may share one."""

    @classmethod
    def load(cls, name_or_dir: str | PathLike[str], *, eos_token_ids: Iterable[int] = ()) -> Self:
        """Load a tokenizer from a folder or a Hugging Face model name.

        `eos_token_ids` replaces the EOS ids listed in `generation_config.json`.
        """
        return cls(model_folder(fspath(name_or_dir), TOKENIZER_FILES), list(eos_token_ids))

    def __init__(self, folder: Path, eos_token_ids: list[int]) -> None:
        self.folder = folder
        self._start = load_encoder(folder)
        self._mid_text = for_mid_text(self._start)
        self.special_ids = self._start.special_ids
        self._pieces = piece_table(self._start)
        self.special_by_piece = {self._pieces[i]: i for i in self.special_ids}
        self.added_tokens = self._start.added_tokens
        self._added_spellings = Spellings(self.added_tokens.values())
        self.vocab_size = len(self._pieces)
        # Why token ids cannot be decoded one by one, if so. Backends that return text still work.
        self.decoding_error = table_error(self._pieces, self._start)

        config = tokenizer_config(folder)
        self.bos_id = self._id_named(config.get("bos_token"))
        bare, whole = self._start.encode("a"), self._start.encode("a", add_special_tokens=True)
        start = whole.index(bare[0]) if bare else len(whole)
        # The tokens that the tokenizer adds before a prompt, such as a BOS, and after it.
        self.prefix, self.suffix = tuple(whole[:start]), tuple(whole[start + len(bare) :])
        # Some models, such as DeepSeek's, ask for a BOS only in tokenizer_config.json.
        is_bos_asked = config.get("add_bos_token") and self.bos_id not in self.prefix
        if is_bos_asked and self.bos_id is not None:
            self.prefix = (self.bos_id, *self.prefix)

        self._eos_id = self._id_named(config.get("eos_token"))
        # Every token id that ends the output, with the tokenizer's own EOS first.
        self.end_ids = self._end_ids_with(eos_token_ids)

    def with_eos_token_ids(self, eos_token_ids: list[int]) -> Self:
        """A copy of the tokenizer as `load` would give it for these ids. The tables are shared."""
        changed = copy(self)
        changed.end_ids = self._end_ids_with(eos_token_ids)
        return changed

    def _end_ids_with(self, eos_token_ids: list[int]) -> tuple[int, ...]:
        own = [] if self._eos_id is None else [self._eos_id]
        end_ids = own + (eos_token_ids or _model_end_ids(self.folder))
        if strays := [i for i in end_ids if not 0 <= i < self.vocab_size]:
            raise SetupError(f"End id {strays[0]} is outside the vocabulary of {self.vocab_size}.")
        return tuple(dict.fromkeys(end_ids))

    def with_end_id(self, token_id: int) -> Self:
        """A copy of the tokenizer that also treats `token_id` as an EOS."""
        extended = copy(self)
        extended.end_ids = tuple(dict.fromkeys([*self.end_ids, token_id]))
        return extended

    def piece(self, token_id: int) -> bytes:
        """A token's bytes. Empty for an id that the tokenizer lacks, as in a padded vocabulary."""
        return self._pieces[token_id] if 0 <= token_id < self.vocab_size else b""

    def encode(self, text: str) -> list[int]:
        """The ids of `text` in the middle of a sequence, with no BOS and no dummy space."""
        return list(chain.from_iterable(map(self._mid_text.encode, text.split(BREAK))))

    def encode_prompt(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a prompt. It has the tokenizer's BOS or other prefix exactly once."""
        return self.prompt_array(text, add_special_tokens=add_special_tokens).tolist()

    def prompt_array(self, text: str, *, add_special_tokens: bool) -> "array[int]":
        """A prompt's token ids as an array, which spares a long prompt an object for each token."""
        first, *others = text.split(BREAK)
        ids = self._start.encode(first)
        ids.extend(chain.from_iterable(map(self._after_break, others)))
        if add_special_tokens:
            already_written = len(list(takewhile(bool, map(eq, self.prefix, ids))))
            ids[:already_written] = array("i", self.prefix)
            ids.extend(self.suffix)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a prompt's ids, special tokens included."""
        [text] = self._start.decode([ids])
        return text

    def spell(self, ids: Sequence[int]) -> str:
        """Decode ids to text, escaping any added token that ordinary tokens happen to spell."""
        pieces = []
        for is_added, run in groupby(ids, self.added_tokens.__contains__):
            text = b"".join(map(self.piece, run)).decode(errors="replace")
            pieces.append(text if is_added else self._added_spellings.escape(text))
        return "".join(pieces)

    def without_suffix(self, tokens: Tokens) -> Tokens:
        """A prompt's tokens without the EOS that some tokenizers append, which would end a chat."""
        return tokens[: len(tokens) - len(self.suffix)]

    def locate(self, text: str, *, add_special_tokens: bool) -> list[tuple[int, Span]]:
        """A prompt's token ids, each with the span of characters that it came from."""
        own = self._start.encode(text)
        spans = character_spans(text, map(self.piece, own))
        if not add_special_tokens:
            return list(zip(own, spans, strict=True))
        ids = self.encode_prompt(text)
        spans += [(0, 0)] * len(self.suffix)
        spans[:0] = [(0, 0)] * (len(ids) - len(spans))
        return list(zip(ids, spans[len(spans) - len(ids) :], strict=True))

    def part_over(self, text: str, tokens: int, cut: Side = "left") -> str | None:
        """`text` cut on one side to a part that still exceeds `tokens` tokens, or else None.

        It tokenizes slices and stops early, so its cost depends on `tokens` and not on the text's
        length. Tokenizing all of a 4 MB prompt would take seconds.
        """
        counted = 0
        for size in range(SLICE_CHARS, len(text), SLICE_CHARS):
            start = len(text) - size if cut == "left" else size - SLICE_CHARS
            counted += len(self.encode(text[start : start + SLICE_CHARS])) - TOKENS_ADDED_BY_A_CUT
            if counted > tokens:
                return text[start:] if cut == "left" else text[:size]
        return None

    def part_if_far_over(self, text: str, tokens: int, cut: Side = "left") -> str | None:
        """A shortened `text` that still exceeds `tokens` tokens, if it has too many characters.

        None for a prompt that is likely to fit, which is therefore tokenized just once.
        """
        is_long = len(text) > MAX_CHARS_PER_TOKEN * tokens
        return self.part_over(text, tokens, cut) if is_long else None

    def truncated(self, tokens: Tokens, ids: Sequence[int], truncation: Truncation) -> Tokens:
        """Truncate a prompt's tokens, whose ids are `ids`, on the left or the right.

        A BOS or EOS that the tokenizer added is kept and counted, since models rely on it.
        """
        count, side = truncation
        if len(tokens) <= count:
            return tokens
        if side == "right":
            has_suffix = tuple(ids[len(ids) - len(self.suffix) :]) == self.suffix
            kept = len(self.suffix) if has_suffix and len(self.suffix) < count else 0
            return tokens[: count - kept] + tokens[len(tokens) - kept :]
        head = self.prefix if self.prefix and self.has_prefix(ids) else (self.bos_id,)
        kept = len(head) if ids[0] == head[0] and len(head) < count else 0
        return tokens[:kept] + tokens[kept - count :]

    def has_prefix(self, ids: Sequence[int]) -> bool:
        return tuple(ids[: len(self.prefix)]) == self.prefix

    def _after_break(self, text: str) -> list[int]:
        """Encode the part of a prompt that follows the `BREAK` inside an escaped special token.

        The part is in mid-text, so SentencePiece's dummy space may come only after an added token.
        """
        start = self._added_spellings.find(text)
        return [*self.encode(text[:start]), *self._start.encode(text[start:])]

    def _id_named(self, token: Any) -> int | None:
        return self._start.id_of(token) if isinstance(token, str) else None


def _model_end_ids(folder: Path) -> list[int]:
    for file in ("generation_config.json", "config.json"):
        match read_json_if_present(folder / file).get("eos_token_id"):
            case int(end_id):
                return [end_id]
            case list(end_ids):
                return end_ids
    return []
