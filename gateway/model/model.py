"""A model as the gateway serves it: names, tokenizer, limits and Triton."""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing
from os.path import normpath
from pathlib import Path
from typing import Any

from gateway.chat.template import ChatTemplate
from gateway.errors import InvalidRequest, SetupError
from gateway.grammar_check.checker import GrammarChecker
from gateway.model.limits import Limits
from gateway.observability.metrics import ModelMetrics
from gateway.request import Ids
from gateway.settings import Settings
from gateway.tokenizer import Tokenizer
from gateway.tokenizer.files import read_json_if_present
from gateway.triton.fleet import Fleet

log = logging.getLogger(__name__)

SAMPLING = ["temperature", "top_k", "top_p", "repetition_penalty"]


class Model:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tokenizer = Tokenizer.load(settings.tokenizer, eos_token_ids=settings.eos_token_ids)
        self.limits = Limits.load(settings, self.tokenizer.folder)
        self.chat_template = ChatTemplate.load(self.tokenizer.folder, settings.chat_template)
        if settings.chat_template and self.chat_template.fault:
            raise SetupError(self.chat_template.fault)
        advised = read_json_if_present(self.tokenizer.folder / "generation_config.json")
        self._advised = {k: advised[k] for k in SAMPLING if advised.get(k) is not None}
        self.fleet = Fleet(settings, self.tokenizer)
        self.grammar_checker = GrammarChecker()
        folder = Path(settings.tokenizer).expanduser()
        own_name = Path(normpath(folder.absolute())).name if folder.is_dir() else settings.tokenizer
        self.names = settings.served_name or [own_name]
        self.metrics = ModelMetrics(self.names[0])
        self._warn_of_missing_end_ids()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with closing(self.grammar_checker):
            async with self.fleet.connected():
                yield

    @property
    def abilities(self) -> list[str]:
        """None are known while no replica is ready."""
        return dialect.abilities if (dialect := self.fleet.dialect) else []

    def sampling_defaults(self) -> dict[str, Any]:
        """Its makers' operator_hint, less what its dialect would refuse: the caller did not ask for it."""
        has_penalty = "repetition_penalty" in self.abilities
        return self._advised | ({} if has_penalty else {"repetition_penalty": 1})

    def check_ids(self, ids: Iterable[int], where: str) -> None:
        """The engine does not check them, and a stray one can fail every request on it."""
        size = self.tokenizer.vocab_size
        for token_id in ids:
            if type(token_id) is not int:
                raise InvalidRequest(f"{where} must hold whole numbers alone, as token ids.")
            if not 0 <= token_id < size:
                raise InvalidRequest(
                    f"{where} has the id {token_id}, outside the vocabulary (0 to {size - 1})."
                )

    def prompt(
        self, prompt: str | list[int], *, add_special_tokens: bool, truncate: int | None
    ) -> tuple[Ids, str | None]:
        """A `Request`'s `prompt_ids` and `prompt_text`."""
        if isinstance(prompt, str):
            whole = self._encode(prompt, add_special_tokens, truncate) if prompt else []
        else:
            whole = prompt
        if not whole:
            raise InvalidRequest("The prompt is empty. Give some text or token ids.")
        ids = self.tokenizer.last_tokens(whole, whole[0], truncate) if truncate else whole
        self.limits.check_prompt(len(ids))
        if not isinstance(prompt, str):
            self.check_ids(ids, "The prompt")
            return tuple(ids), None
        if len(ids) < len(whole):
            prompt = b"".join(map(self.tokenizer.piece, ids)).decode(errors="replace")
        return tuple(ids), self.tokenizer.text_for_backend(prompt, ids)

    def text_of(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        ordinary = (i for i in prompt if i not in self.tokenizer.special_ids)
        return b"".join(map(self.tokenizer.piece, ordinary)).decode(errors="replace")

    def _warn_of_missing_end_ids(self) -> None:
        listed = (self.tokenizer.folder / "generation_config.json").exists()
        if not self.tokenizer.end_ids:
            log.warning(
                "No EOS is known, so every generation will run to its limit: put the model's "
                "tokenizer_config.json and generation_config.json beside the tokenizer, "
                "or give --eos-token-ids."
            )
        elif not (listed or self.settings.eos_token_ids):
            log.warning(
                "The tokenizer has no generation_config.json, so the end ids are %s: if the model "
                "has others, give them with --eos-token-ids.",
                list(self.tokenizer.end_ids),
            )

    def _encode(self, text: str, add_special_tokens: bool, truncate: int | None) -> list[int]:
        most = self.limits.max_input_tokens
        if truncate and (most is None or truncate <= most):
            text = self.tokenizer.tail_over(text, truncate) or text
        elif most is not None and self.tokenizer.tail_over(text, most):
            raise self.limits.prompt_too_long()
        return self.tokenizer.encode_prompt(text, add_special_tokens=add_special_tokens)
