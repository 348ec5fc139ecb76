"""A served model: its names, tokenizer, chat format, token limits and Triton replicas."""

import logging
from array import array
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from copy import copy
from os.path import normpath
from pathlib import Path
from typing import Any, Self

from gateway import caller
from gateway.errors import InvalidRequest, PromptTooLong
from gateway.grammar_check.checker import GrammarChecker
from gateway.lora import weights
from gateway.model.adapters import load_adapter
from gateway.model.chat_format import load_chat_format
from gateway.model.limits import Limits
from gateway.model.logits_budget import LogitsBudget
from gateway.observability.metrics import ModelMetrics
from gateway.request import Adapter, Request
from gateway.settings import ONLY_IN_FILE, ServerSettings, Settings
from gateway.tokenizer import Tokenizer
from gateway.tokenizer.files import read_json_if_present
from gateway.tokenizer.tokenizer import Tokens
from gateway.triton.engine_build import EngineBuild
from gateway.triton.fleet import Fleet

log = logging.getLogger(__name__)

SAMPLING_KEYS = ["temperature", "top_k", "top_p", "repetition_penalty"]
LARGE_CONTEXT = 2**17  # The size to probe a backend with, if the model's files give none.
# Tokenizing takes time and memory, so a prompt is counted only up to this many tokens, or twice
# the model's limit if that is more.
MAX_TOKENS_COUNTED = 200_000


class Model:
    """Everything that the gateway knows about one model. A reload replaces it if it changes."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer | None = None) -> None:
        self.settings, self.sources = settings, sources(settings)
        self.tokenizer = tokenizer or Tokenizer.load(
            settings.tokenizer, eos_token_ids=settings.eos_token_ids
        )
        build = EngineBuild.read(settings.engine_config)
        self.limits = Limits.load(settings, self.tokenizer.folder, build)
        self.chat = load_chat_format(settings, self.tokenizer)
        config = read_json_if_present(self.tokenizer.folder / "generation_config.json")
        self._sampling_defaults = {k: config[k] for k in SAMPLING_KEYS if config.get(k) is not None}
        self.fleet = Fleet(settings, self.tokenizer, build)
        self.logits_budget = LogitsBudget()
        self.grammar_checker = GrammarChecker()
        folder = Path(settings.tokenizer).expanduser()
        own_name = Path(normpath(folder.absolute())).name if folder.is_dir() else settings.tokenizer
        self.names = settings.served_name or [own_name]
        self.metrics = ModelMetrics(self.names[0])
        self.warnings: dict[str, str] = {}  # By kind.
        self.base_name = self.names[0]
        self.adapter: Adapter | None = None
        # Each adapter is served as a model of its own, which shares everything else with this one.
        adapters = [load_adapter(lora, self.tokenizer.folder, build) for lora in settings.lora]
        self.adapted: list[Model] = list(map(self._with, adapters))
        self._warn_of_missing_end_ids()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep the connections to Triton and the grammar checker open for the duration."""
        with closing(self.grammar_checker):
            async with self.fleet.connected():
                yield

    @property
    def abilities(self) -> list[str]:
        """The features that any replica supports. Empty while none has the model loaded."""
        return list(dict.fromkeys(name for d in self.fleet.dialects for name in d.abilities))

    @property
    def max_scored_tokens(self) -> int | None:
        """The longest output that can have top log probabilities, if --max-logits-mib limits it."""
        limits = (dialect.max_scored_tokens("generation_logits") for dialect in self.fleet.dialects)
        return min(filter(None, limits), default=None)

    def warn(self, kind: str, warning: str) -> None:
        """Log the first warning of each kind, and keep it for `/info`."""
        if kind not in self.warnings:
            self.warnings[kind] = warning
            log.warning("%s", warning)

    def sampling_defaults(self) -> dict[str, Any]:
        """Sampling defaults from generation_config.json, without those the backend would refuse."""
        if "repetition_penalty" in self.abilities:
            return self._sampling_defaults
        return self._sampling_defaults | {"repetition_penalty": 1}

    async def check_minimum_fits(self, request: Request) -> None:
        """Refuse a min_new_tokens that would hang a backend whose context is smaller than ours."""
        if not request.rules.min_new_tokens or self.settings.max_total_tokens:
            return
        needed = len(request.prompt_ids) + request.rules.min_new_tokens
        for replica in self.fleet.usable:
            if replica.dialect and replica.dialect.hangs_if_minimum_does_not_fit:
                size = await replica.context_size(self.limits.max_total_tokens or LARGE_CONTEXT)
                if size and needed > size:
                    raise InvalidRequest(
                        f"The prompt and {request.field_names['min_new_tokens']} need {needed} "
                        f"tokens, which do not fit in the backend's {size}-token context."
                    )

    def check_ids(self, ids: Sequence[Any], field_name: str) -> None:
        """Refuse anything that is not an id of the vocabulary.

        TensorRT-LLM does not check ids, and a bad one can fail every request on the engine.
        """
        _check_are_integers(ids, field_name)
        size = self.tokenizer.vocab_size
        for token_id in (min(ids), max(ids)) if ids else ():
            if not 0 <= token_id < size:
                raise InvalidRequest(
                    f"{field_name} has the id {token_id}, outside the vocabulary (0 to {size - 1})."
                )

    def encode_prompt(
        self,
        prompt: str | list[int],
        *,
        add_special_tokens: bool,
        add_eos: bool,
        truncate: int | None,
    ) -> tuple[Sequence[int], str | None]:
        """Validate and truncate a prompt. Returns a `Request`'s `prompt_ids` and `prompt_text`."""
        caller.raise_if_left()
        if not isinstance(prompt, str):
            kept = self._fitted(prompt, truncate)
            # Check the ids that truncation removes too, since a reply may echo them.
            _check_are_integers(prompt, "The prompt")
            self.check_ids(kept, "The prompt")
            return array("i", kept), None
        whole = self._tokenize(prompt, add_special_tokens, truncate) if prompt else array("i")
        if add_special_tokens and not add_eos:
            whole = self.tokenizer.without_appended(whole)
        ids = self._fitted(whole, truncate)
        if len(ids) < len(whole):
            prompt = self.tokenizer.spell(ids)
        return ids, self.tokenizer.text_for_backend(prompt, ids)

    def count_chat_tokens(self, prompt: str, *, add_special_tokens: bool) -> int:
        """A chat prompt's length, even if that is over the model's limit."""
        limit = self.limits.max_input_tokens
        most = max(MAX_TOKENS_COUNTED, 2 * (limit or 0))
        if self.tokenizer.tail_if_far_over(prompt, most):
            raise PromptTooLong(
                f"The prompt is too long to count: it has more than {most} tokens. Shorten it.",
                limit=limit,
            )
        return len(self.tokenizer.encode_chat(prompt, add_special_tokens=add_special_tokens))

    def text_of(self, prompt: str | list[int]) -> str:
        """A validated prompt as text, for a reply that echoes it."""
        if isinstance(prompt, str):
            return prompt
        ordinary = (i for i in prompt if i not in self.tokenizer.special_ids)
        return b"".join(map(self.tokenizer.piece, ordinary)).decode(errors="replace")

    def _with(self, adapter: Adapter) -> Self:
        adapted = copy(self)
        adapted.adapter, adapted.names, adapted.adapted = adapter, [adapter.name], []
        adapted.metrics = ModelMetrics(adapter.name)
        return adapted

    def _warn_of_missing_end_ids(self) -> None:
        listed = (self.tokenizer.folder / "generation_config.json").exists()
        if not self.tokenizer.end_ids:
            log.warning(
                "No EOS token is known, so every generation will run to its limit: put the model's "
                "tokenizer_config.json and generation_config.json beside the tokenizer, "
                "or give --eos-token-ids."
            )
        elif not (listed or self.settings.eos_token_ids):
            log.warning(
                "The tokenizer has no generation_config.json, so the end ids are %s: if the model "
                "has others, give them with --eos-token-ids.",
                list(self.tokenizer.end_ids),
            )

    def _fitted(self, ids: Tokens, truncate: int | None) -> Tokens:
        """A prompt's ids after truncation. Raises if there are none, or too many."""
        if not ids:
            raise InvalidRequest("The prompt is empty. Give some text or token ids.")
        kept = self.tokenizer.last_tokens(ids, ids[0], truncate) if truncate else ids
        self.limits.check_prompt(len(kept))
        return kept

    def _tokenize(self, text: str, add_special_tokens: bool, truncate: int | None) -> "array[int]":
        """Tokenize a prompt, skipping text that would be refused or truncated anyway."""
        most = self.limits.max_input_tokens
        if truncate and (most is None or truncate <= most):
            text = self.tokenizer.tail_if_far_over(text, truncate) or text
        elif most is not None and self.tokenizer.tail_if_far_over(text, most):
            raise self.limits.prompt_too_long()
        return self.tokenizer.prompt_array(text, add_special_tokens=add_special_tokens)


def sources(settings: Settings) -> dict[str, Any]:
    """What a model is made from: its own settings, and when each of their files last changed."""
    own = settings.model_dump(exclude={*ServerSettings.model_fields, "config", *ONLY_IN_FILE})
    files = [value for value in own.values() if isinstance(value, Path)]
    folders = [Path(lora.folder).expanduser() for lora in settings.lora if lora.folder]
    files += [folder / name for folder in folders for name in weights.FILES]
    return own | {"changed": [file.stat().st_mtime_ns for file in files if file.is_file()]}


def _check_are_integers(ids: Sequence[Any], field_name: str) -> None:
    if not set(map(type, ids)) <= {int}:
        raise InvalidRequest(f"{field_name} must hold only whole numbers, as token ids.")
