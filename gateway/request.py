"""The validated requests that a model serves: to generate, to score a prompt, and to embed one.

Each has its defaults filled in, and no trace of the wire format that it came in.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Self

Ids = tuple[int, ...]
FinishReason = Literal["length", "eos_token", "stop_sequence"]
GrammarKind = Literal["json", "json_schema", "regex", "ebnf"]
# Where a prompt leaves the model's reasoning. "open": the prompt ends inside the reasoning tags.
# "may_open": the model may open them itself. "closed": the prompt ends with reasoning that an
# earlier backend request of this generation wrote. "answering": the answer had begun before that.
ThinkingMode = Literal["may_open", "open", "closed", "answering"]
Side = Literal["left", "right"]
# The most likely tokens at one position, as pairs of a token id and its log probability.
TopLogprobs = tuple[tuple[int, float], ...]


class TokenScore(NamedTuple):
    """How likely a token was at its position. The likeliest token has `rank` 1."""

    id: int
    logprob: float
    rank: int
    top_logprobs: TopLogprobs


class Adapter(NamedTuple):
    """A LoRA adapter. `is_local` says that the gateway can read its weights from `folder`."""

    name: str
    folder: str | None
    task_id: int
    is_local: bool


class Truncation(NamedTuple):
    """How to truncate a prompt: keep at most `tokens` tokens, and cut the rest from `side`."""

    tokens: int
    side: Side = "left"


class GrammarEngine(IntEnum):
    """The library with which a backend compiles grammars, from most to least permissive."""

    LLGUIDANCE = 1
    XGRAMMAR = 2
    OLD_XGRAMMAR = 3  # xgrammar up to 0.1.18 or so, which cannot parse left recursion.


class ReasoningTags(NamedTuple):
    """The text that a model family writes before and after its reasoning."""

    open: str
    close: str
    after_close: str = ""  # What the model writes between its reasoning and its answer.
    # The header that starts the answer, for a family such as gpt-oss whose output has channels.
    answer_header: str = ""
    # The family's own `ReasoningSplitter` class, if a pair of tags does not describe its output.
    splitter: Callable[..., Any] | None = None

    @property
    def has_channels(self) -> bool:
        return bool(self.answer_header)


THINK_TAGS = ReasoningTags("<think>", "</think>", after_close="\n\n")


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """A generation's stop conditions, and which of its tokens appear in the output text."""

    max_new_tokens: int
    min_new_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_sequences: tuple[Ids, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    end_id: int | None = None  # The caller's own EOS id. The tokenizer's end ids still apply.
    # If `thinking` is set, text between `reasoning_tags` goes to `Token.reasoning`, and no stop
    # matches there.
    thinking: ThinkingMode | None = None
    reasoning_tags: ReasoningTags = THINK_TAGS
    has_special_tags: bool = False  # Whether `reasoning_tags` contain any special token.
    # Whether to generate only the reasoning. The stream then ends, as at a stop sequence, once the
    # reasoning is over or the answer starts without any.
    reasoning_only: bool = False
    # Special tokens that a tool parser needs to see. Each is reported in `Token.markers`.
    marked_ids: Ids = ()
    # The zero-width separators that escape special tokens in a text prompt, each paired with the
    # character before it. If the model copies them, they are removed from its output.
    separators: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise ValueError("max_new_tokens must be at least 1")
        # Refuse a bare string, because each of its characters would become a stop sequence.
        if isinstance(self.stop, str):
            raise TypeError(f"stop must be a tuple of strings, such as ({self.stop!r},)")


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """The parameters of random sampling. A greedy request has none."""

    seed: int | None = None  # None if neither the caller nor the reply needs a particular seed.
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True, slots=True)
class Grammar:
    """A constraint for structured output, in the form that backends accept.

    The kind `json` allows any JSON and has no text. The kind `ebnf` is a GBNF grammar.
    """

    kind: GrammarKind
    text: str = ""
    # The request field that asked for this grammar, so that an error can name it.
    field_name: str = field(default="grammar", compare=False)
    # The strictest grammar engine that this grammar was made safe for. None before that rewrite.
    safe_for: GrammarEngine | None = field(default=None, compare=False)
    # The caller's JSON schema, kept because this rewritten copy of it may have lost keywords.
    original: "Grammar | None" = field(default=None, compare=False)

    @classmethod
    def of_schema(cls, schema: Any, field_name: str) -> Self:
        """A grammar for a JSON schema. Key order is kept, since the model writes in that order."""
        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
        return cls("json_schema", text, field_name)

    @classmethod
    def of_choices(cls, choices: list[str], field_name: str = "grammar") -> Self:
        """A grammar that allows exactly one of the given strings."""
        literals = json.dumps(choices, ensure_ascii=False, separators=(" | ", ""))[1:-1]
        return cls("ebnf", f"root ::= {literals}", field_name)


@dataclass(frozen=True, slots=True, kw_only=True)
class BaseRequest:
    """The base class of requests to generate, score and embed: a prompt, and where to run it."""

    prompt_ids: Sequence[int]
    adapter: Adapter | None = None
    routing_key: bytes | None = None  # Requests with the same routing key prefer the same replica.
    cache_salt: str | None = None  # Requests with different salts share no cached prefix.


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerateRequest(BaseRequest):
    """A request to continue a prompt. Each API translates its own body into these."""

    # The prompt as escaped text, for a backend that tokenizes for itself. None if it came as ids.
    prompt_text: str | None
    rules: Rules
    sampling: Sampling | None = None  # The sampling parameters, or None for greedy decoding.
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    bad_words: tuple[str, ...] = ()
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] = ()  # If there are any, no other token may be generated.
    returns_ids: bool = False  # Whether the reply lists the ids of the generated tokens.
    logprobs: bool = False
    top_logprobs: int = 0  # How many of the most likely tokens to report at each position.
    images: tuple[str, ...] = ()  # The image files in base64, in the prompt's order.
    streamed: bool = True  # Whether the client reads the output as it is generated.
    grammar: Grammar | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoreRequest(BaseRequest):
    """A request for the log probability of each of a prompt's own tokens.

    It is never part of a `GenerateRequest`, because a stream would be sent the prompt's logits
    again with every token.
    """

    top_logprobs: int  # How many of the most likely tokens to report at each position.


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbedRequest(BaseRequest):
    """A request for a prompt's embedding, shortened to `dimensions` if that is set."""

    dimensions: int | None = None


Request = GenerateRequest | ScoreRequest | EmbedRequest
