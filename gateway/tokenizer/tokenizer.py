"""The `Tokenizer` class: encoding prompts and stops, and the bytes of each token id."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self, TypeVar

from gateway.errors import SetupError
from gateway.tokenizer.escaping import BREAK, Spellings, for_text_backend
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
MAX_CHARS_PER_TOKEN = 6  # Prose and code average three to five.


class Tokenizer:
    """A model's tokenizer, with its BOS and end ids. Streams and threads may share one."""

    @classmethod
    def load(cls, name_or_dir: str | PathLike[str], *, eos_token_ids: Iterable[int] = ()) -> Self:
        """Load from a folder or a Hugging Face name.

        `eos_token_ids` replaces the end ids listed in `generation_config.json`.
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
        # An error message if ids cannot be decoded with the table. Text backends still work then.
        self.fault = table_error(self._pieces, self._start)

        config = tokenizer_config(folder)
        self._bos_id = self._id_named(config.get("bos_token"))
        # Some models, such as DeepSeek's, ask for a BOS only in tokenizer_config.json.
        self._always_adds_bos = bool(config.get("add_bos_token"))

        self._adds_bos = self.encode_prompt("a")[:1] == [self._bos_id]

        bare, whole = self._start.encode("a"), self._start.encode("a", add_special_tokens=True)
        self._appended_tokens = whole[::-1].index(bare[-1]) if bare else 0

        eos_id = self._id_named(config.get("eos_token"))
        end_ids = ([] if eos_id is None else [eos_id]) + (eos_token_ids or _model_end_ids(folder))
        if strays := [i for i in end_ids if not 0 <= i < self.vocab_size]:
            raise SetupError(f"End id {strays[0]} is outside the vocabulary of {self.vocab_size}.")
        # The tokenizer's own EOS comes first.
        self.end_ids = tuple(dict.fromkeys(end_ids))

    def piece(self, token_id: int) -> bytes:
        """A token's bytes. Empty for an id that the tokenizer lacks, as in a padded vocabulary."""
        return self._pieces[token_id] if 0 <= token_id < self.vocab_size else b""

    def encode(self, text: str) -> list[int]:
        """The ids of `text` in the middle of a sequence, with no BOS and no dummy space."""
        return [
            token_id for piece in text.split(BREAK) for token_id in self._mid_text.encode(piece)
        ]

    def encode_prompt(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a prompt, with exactly one BOS if the tokenizer adds one."""
        return self.prompt_array(text, add_special_tokens=add_special_tokens).tolist()

    def prompt_array(self, text: str, *, add_special_tokens: bool) -> "array[int]":
        """`encode_prompt` as an array, which spares a long prompt an object for each token."""
        first, *others = text.split(BREAK)
        ids = self._start.encode(first, add_special_tokens=add_special_tokens)
        if others:
            end = len(self.without_appended(ids)) if add_special_tokens else len(ids)
            ids[end:end] = array("i", chain.from_iterable(map(self._after_break, others)))
        return self._with_one_bos(ids) if add_special_tokens else ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a prompt's ids, special tokens included."""
        [text] = self._start.decode([ids])
        return text

    def spell(self, ids: Sequence[int]) -> str:
        """Text for these ids, escaped where ordinary tokens spell an added token."""
        pieces = []
        for is_added, run in groupby(ids, self.added_tokens.__contains__):
            text = b"".join(map(self.piece, run)).decode(errors="replace")
            pieces.append(text if is_added else self._added_spellings.escape(text))
        return "".join(pieces)

    def encode_chat(self, prompt: str, *, add_special_tokens: bool) -> list[int]:
        """A chat prompt's ids. They never end in an added EOS, since the reply has yet to come."""
        ids = self.encode_prompt(prompt, add_special_tokens=add_special_tokens)
        return self.without_appended(ids) if add_special_tokens else ids

    def without_appended(self, tokens: Tokens) -> Tokens:
        """A prompt's tokens without the EOS that some tokenizers append, which would end a chat."""
        return tokens[: len(tokens) - self._appended_tokens]

    def text_for_backend(self, text: str, ids: Sequence[int]) -> str | None:
        """The prompt text for a backend that tokenizes it and adds the BOS itself.

        `ids` are the ids wanted. None is returned if they lack a BOS that the backend would add.
        """
        text = for_text_backend(text)
        if not self._adds_bos:
            return text
        return text.removeprefix(self.piece(ids[0]).decode()) if ids[0] == self._bos_id else None

    def locate(self, text: str, *, add_special_tokens: bool) -> list[tuple[int, Span]]:
        """The ids of `encode_prompt`, each with the span of characters that it came from."""
        own = self._start.encode(text)
        spans = character_spans(text, map(self.piece, own))
        if not add_special_tokens:
            return list(zip(own, spans, strict=True))
        ids = self.encode_prompt(text)
        spans += [(0, 0)] * self._appended_tokens
        spans[:0] = [(0, 0)] * (len(ids) - len(spans))
        return list(zip(ids, spans[len(spans) - len(ids) :], strict=True))

    def tail_over(self, text: str, tokens: int) -> str | None:
        """A suffix of `text` that has more than `tokens` tokens, or None if none is found.

        It tokenizes slices from the end and stops early, so its cost depends on `tokens` and not on
        the text's length. Tokenizing all of a 4 MB prompt would take seconds.
        """
        counted = 0
        for start in range(len(text) - SLICE_CHARS, 0, -SLICE_CHARS):
            counted += len(self.encode(text[start : start + SLICE_CHARS])) - TOKENS_ADDED_BY_A_CUT
            if counted > tokens:
                return text[start:]
        return None

    def tail_if_far_over(self, text: str, tokens: int) -> str | None:
        """`tail_over`, but only for a text so long that it is unlikely to fit.

        So a prompt that fits is nearly always tokenized just once.
        """
        return self.tail_over(text, tokens) if len(text) > MAX_CHARS_PER_TOKEN * tokens else None

    def last_tokens(self, tokens: Tokens, first_id: int, count: int) -> Tokens:
        """Truncate a prompt to its last `count` tokens. A BOS is kept, since models rely on it."""
        if len(tokens) > count > 1 and first_id == self._bos_id:
            return tokens[:1] + tokens[1 - count :]
        return tokens[-count:]

    def _after_break(self, text: str) -> list[int]:
        """The ids of a prompt's text after a break, with a dummy space only where it would be."""
        start = self._added_spellings.find(text)
        return [*self.encode(text[:start]), *self._start.encode(text[start:])]

    def _with_one_bos(self, ids: "array[int]") -> "array[int]":
        bos, start = self._bos_id, ids[:2].tolist()
        if bos is not None and self._always_adds_bos and start[:1] != [bos]:
            ids.insert(0, bos)
        return ids[1:] if start == [bos, bos] else ids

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
