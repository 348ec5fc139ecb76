"""A served model: its names, tokenizer, chat format, token limits and Triton replicas."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from os.path import normpath
from pathlib import Path
from typing import Any, Self

from gateway.chat.prepared import PreparedChat
from gateway.chat.prompt.format import ChatFormat
from gateway.chat.reply.parser import ReplyParser
from gateway.chat.tool_use import ToolUse
from gateway.lora.loading import load_adapter
from gateway.model.chat_format import load_chat_format, with_end_of_turn
from gateway.model.limits import TokenLimits
from gateway.model.prompt_encoder import PromptEncoder, check_ids
from gateway.model.source import ModelSource
from gateway.observability.metrics import ModelMetrics
from gateway.request import Adapter, GenerateRequest
from gateway.scheduler import Pool, Scheduler
from gateway.tokenizer import Tokenizer
from gateway.tokenizer.files import read_json_if_present
from gateway.triton.dialects.base import Dialect
from gateway.triton.engine_build import EngineBuild
from gateway.triton.fleet import Fleet
from gateway.triton.tokenizer_check import vocabulary_sizes

# The sampling defaults that generation_config.json may set, each with the value that does nothing.
NEUTRAL_SAMPLING = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


class Model:
    """Everything that the gateway knows about one model. A reload replaces it if it changes."""

    def __init__(self, source: ModelSource, tokenizer: Tokenizer) -> None:
        settings = self.settings = source.settings
        self.fingerprint, self.tokenizer_source = source.fingerprint(), source.tokenizer
        build = EngineBuild.read(settings.engine_config)
        self._limits = TokenLimits.load(settings, tokenizer.folder, build)
        self._chat = load_chat_format(settings, tokenizer)
        self._chat_without_special_tokens = replace(self._chat, shows_special_tokens=False)
        self.tokenizer = with_end_of_turn(settings, tokenizer, self._chat.template)
        config = read_json_if_present(tokenizer.folder / "generation_config.json")
        self._sampling_defaults = {
            name: config[name]
            for name, neutral in NEUTRAL_SAMPLING.items()
            if config.get(name) not in (None, neutral)
        }
        self.largest_vocabulary = vocabulary_sizes(tokenizer).stop
        self.fleet = Fleet(settings, self.tokenizer, build)
        # The engine reserves memory for each request's logits, and could run out.
        self.logits, self.logits_scheduler = Pool("room for its logits"), Scheduler()
        folder = Path(settings.tokenizer).expanduser()
        own_name = Path(normpath(folder.absolute())).name if folder.is_dir() else settings.tokenizer
        self.names = settings.served_name or [own_name]
        self._metrics: ModelMetrics | None = ModelMetrics(self.names[0])
        self.base_name = self.names[0]
        self.adapter: Adapter | None = None
        # Each adapter is served as a model of its own, which shares everything else with this one.
        loaded = (load_adapter(lora, self.tokenizer.folder, build) for lora in settings.lora)
        adapters = source.adapters or loaded
        self.adapted: list[Model] = list(map(self._with, adapters))

    @property
    def metrics(self) -> ModelMetrics:
        """The model's time series. An adapter's are made on first use, as there may be hundreds."""
        self._metrics = self._metrics or ModelMetrics(self.names[0])
        return self._metrics

    @property
    def abilities(self) -> list[str]:
        """The features that any replica supports. Empty while none has the model loaded."""
        return list(dict.fromkeys(name for d in self.fleet.dialects for name in d.abilities))

    @property
    def max_scored_tokens(self) -> int | None:
        """The longest output that can have top log probabilities, if --max-logits-mib limits it."""
        limits = (dialect.max_scored_tokens("generation_logits") for dialect in self.fleet.dialects)
        return min(filter(None, limits), default=None)

    @property
    def limits(self) -> TokenLimits:
        """The model's token limits. If replicas report context sizes, the smallest is used."""
        sizes = [size for r in self.fleet.replicas if (size := r.facts.context_size)]
        return replace(self._limits, max_total_tokens=min(sizes)) if sizes else self._limits

    @property
    def chat(self) -> ChatFormat:
        backend = self.text_backend
        drops_them = backend and "special_tokens" in backend.missing
        return self._chat_without_special_tokens if drops_them else self._chat

    @property
    def text_backend(self) -> Dialect | None:
        """The backend's `Dialect` if it takes prompts only as text, not token ids. Else None."""
        return next((d for d in self.fleet.dialects if "token_id_prompts" in d.missing), None)

    @property
    def prompts(self) -> PromptEncoder:
        return PromptEncoder(self.tokenizer, self.limits, self.text_backend)

    @property
    def warnings(self) -> list[str]:
        """Warnings for the operator if the backend lacks reasoning or a sampling default."""
        warnings = [
            f"generation_config.json sets {name}, which is not applied: {dialect.missing[name]}."
            for name in sorted(self._sampling_defaults.keys() - self.sampling_defaults().keys())
            for dialect in self.fleet.dialects[:1]
        ]
        if self.chat.is_reasoning_invisible:
            warnings.append(
                "This model cannot reason here, because the backend leaves the reasoning tags out "
                "of its output. Reasoning is turned off, and a request that needs it is refused."
            )
        return warnings

    def sampling_defaults(self) -> dict[str, Any]:
        """Sampling defaults from generation_config.json, without those the backend would refuse."""
        dialects = self.fleet.dialects
        return {
            name: value
            for name, value in self._sampling_defaults.items()
            if not (dialects and all(name in dialect.missing for dialect in dialects))
        }

    def reply_parser(
        self, chat: PreparedChat, tool_use: ToolUse | None, *, streamed: bool
    ) -> ReplyParser:
        """A parser that splits a chat's generated tokens into text, reasoning and tool calls."""
        return ReplyParser(
            tool_use or chat.framed_answer,
            streamed=streamed,
            streams_arguments=streamed and self.settings.stream_tool_arguments,
            tag_in_prompt=chat.closing_tag_in_prompt,
        )

    def check_ids(self, ids: Sequence[Any], field_name: str) -> None:
        check_ids(self.tokenizer, ids, field_name)

    def echo_of(self, prompt: str | list[int], request: GenerateRequest) -> str:
        """A prompt as text, for a reply that repeats it, without what truncation cut off."""
        if isinstance(prompt, str) and prompt == request.prompt_text:
            return prompt
        ordinary = (i for i in request.prompt_ids if i not in self.tokenizer.special_ids)
        return b"".join(map(self.tokenizer.piece, ordinary)).decode(errors="replace")

    def _with(self, adapter: Adapter) -> Self:
        adapted = copy(self)
        adapted.adapter, adapted.names, adapted.adapted = adapter, [adapter.name], []
        adapted._metrics = None
        return adapted
