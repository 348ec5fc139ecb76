"""The interface between the gateway and one kind of Triton model, which is called a dialect."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from gateway.config.settings import BackendSettings, ModelSettings
from gateway.errors import BackendUnavailable, InvalidRequest, SetupError, quoted
from gateway.lora.weights import read_weights
from gateway.request import (
    Adapter,
    FinishReason,
    GrammarEngine,
    Ids,
    Request,
    TokenScore,
    TopLogprobs,
)
from gateway.tokenizer import Tokenizer
from gateway.tokenizer.escaping import for_text_backend
from gateway.triton.facts import Facts
from gateway.triton.responses import Response
from gateway.triton.tensors import NUMPY_TYPES, Signature


class Ability(NamedTuple):
    """A feature that only some backends have."""

    is_needed_by: Callable[[Request], object]
    if_missing: str  # Completes the sentence "This backend ...".


# `/info` lists a model's abilities by these names.
ABILITIES = {
    "token_id_prompts": Ability(
        lambda request: request.prompt_text is None and not request.pooling,
        "takes only text, and adds the BOS itself",
    ),
    "stop_token_ids": Ability(
        lambda request: request.rules.stop_token_sequences or request.returns_ids,
        "returns text without token ids",
    ),
    "min_new_tokens": Ability(
        lambda request: request.rules.min_new_tokens, "has no minimum output length"
    ),
    "ignore_eos": Ability(lambda request: request.rules.ignore_eos, "always ends at EOS"),
    "special_tokens": Ability(
        lambda request: (
            request.rules.marked_ids
            or request.rules.has_special_tags
            or not request.rules.skip_special_tokens
        ),
        "leaves special tokens, such as tool-call markers and reasoning tags, out of its output",
    ),
    "sampling": Ability(lambda request: request.sampling, "has only greedy decoding"),
    "min_p": Ability(lambda request: request.sampling and request.sampling.min_p, "has no min-p"),
    "logit_bias": Ability(lambda request: request.logit_bias, "cannot bias token ids"),
    "repetition_penalty": Ability(
        lambda request: request.repetition_penalty, "has no repetition penalty"
    ),
    "presence_penalty": Ability(
        lambda request: request.presence_penalty, "has no presence penalty"
    ),
    "frequency_penalty": Ability(
        lambda request: request.frequency_penalty, "has no frequency penalty"
    ),
    "bad_words": Ability(lambda request: request.bad_words, "cannot ban words"),
    "logprobs": Ability(
        # A generated token's score comes with those of its alternatives, if they are asked for.
        lambda request: (
            request.logprobs and not (request.top_logprobs or request.only_scores_prompt)
        ),
        "returns no log probabilities",
    ),
    "top_logprobs": Ability(
        lambda request: request.top_logprobs,
        "reports only the generated tokens, and not their alternatives",
    ),
    "prompt_logprobs": Ability(
        lambda request: request.prompt_logprobs is not None, "cannot score the prompt's tokens"
    ),
    "grammar": Ability(lambda request: request.grammar, "has no guided decoding"),
    "lora": Ability(lambda request: request.adapter, "takes no adapters"),
    "images": Ability(lambda request: request.images, "takes no inline images"),
    "embeddings": Ability(lambda request: request.pooling, "has no embeddings"),
}


@dataclass(frozen=True, slots=True)
class BackendRequest:
    """A request with its Triton request id, and with the stops that the backend may be sent."""

    id: str
    request: Request
    end_id: int | None
    stop_words: Sequence[Ids]
    stop_strings: Sequence[str]


@dataclass(slots=True)
class IdChunk:
    """The new token ids in one response."""

    ids: Sequence[int]
    logprobs: Sequence[float] | None = None
    final: bool = False
    whole: bool = False  # True for the only response of a model that does not stream.
    reason: FinishReason | None = None
    prompt_tokens: int | None = None
    top_logprobs: Sequence[TopLogprobs] = ()
    cached_tokens: int | None = None  # How much of the prompt the backend found in its KV cache.
    prompt_scores: Sequence[TokenScore] = ()


@dataclass(slots=True)
class TextChunk:
    """The new text in one response, with the backend's finish reason and counts if it has them."""

    text: bytes
    final: bool
    reason: FinishReason | None = None
    tokens: int | None = None
    prompt_tokens: int | None = None
    embedding: NDArray[Any] | None = None


Chunk = IdChunk | TextChunk


@dataclass(frozen=True, slots=True)
class EncodedRequest:
    """One generation as gRPC messages for a particular model, with the reader of its responses."""

    request: Any
    # The message that ends the generation early, with the request id left blank. None if the model
    # has no input named `stop`.
    stop_request: Any | None
    read: Callable[[Response], Chunk]
    stop_words: Sequence[Ids] = ()  # The sequences of token ids on which the backend must end.
    tokens_per_response: int = 1  # How many tokens the backend may generate before it responds.
    has_logits: bool = False  # Whether its responses are large enough to be read on a thread.


@dataclass(frozen=True, slots=True)
class Problem:
    """Something wrong with a deployment, and what its operator can do about it."""

    cause: str
    fix: str
    is_by_design: bool = False  # Whether it comes with this kind of model, however that is set up.

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


class Dialect(ABC):
    """Encodes requests for one kind of Triton model, and knows which features it supports."""

    name: ClassVar[str]
    title: ClassVar[str]  # What error messages call this backend.
    identified_by: ClassVar[set[str]]  # A model that declares all of these inputs is of this kind.
    # The abilities of this backend. If an ability lists input tensors, the model must declare one
    # of them. Several names are one input that was renamed between releases, newest first.
    supports: ClassVar[dict[str, list[str]]]
    takes_stops: ClassVar[bool] = True
    # Whether the backend can continue a failed stream, given its prompt and generated token ids.
    can_resume: ClassVar[bool] = False
    # Whether the backend gets an adapter's weights from the gateway, and not from its own disk.
    takes_adapter_weights: ClassVar[bool] = False

    def __init__(
        self, signature: Signature, tokenizer: Tokenizer, settings: BackendSettings
    ) -> None:
        self.signature, self.tokenizer, self.settings = signature, tokenizer, settings
        # `check` has no settings for serving a model, and so gets the defaults.
        self.served = settings if isinstance(settings, ModelSettings) else ModelSettings()
        self.streaming_problem = self._why_no_streaming()
        self.streams = self.streaming_problem is None
        # The abilities that this model lacks, each with the reason.
        self.missing = {name: why for name in ABILITIES if (why := self._why_missing(name))}
        self.abilities = [name for name in ABILITIES if name not in self.missing]
        if self.streams:
            self.abilities.insert(0, "streaming")
        self.warnings = [str(self.streaming_problem)] if self.streaming_problem else []
        self.facts = Facts()
        self._by_facts: dict[Facts, Dialect] = {self.facts: self}

    @classmethod
    def wrapped_models(cls, config: Any) -> list[str]:
        """The names of the other Triton models to which a model of this kind passes requests."""
        return []

    @property
    def grammar_engine(self) -> GrammarEngine:
        return GrammarEngine.XGRAMMAR

    @property
    @abstractmethod
    def release(self) -> str:
        """The backend's version, as closely as its declared tensors reveal it."""

    @property
    def reports_prompt_tokens(self) -> bool:
        """Whether the backend tokenizes a prompt itself, and can say how many tokens it got."""
        return "token_id_prompts" in self.missing and "num_input_tokens" in self.signature.outputs

    @property
    def reports_context_size(self) -> bool:
        """Whether to learn the context size from the backend's refusal of a long prompt."""
        return False

    @property
    def has_facts_to_tell(self) -> bool:
        return self.reports_prompt_tokens or self.reports_context_size

    def knowing(self, facts: Facts) -> "Dialect":
        """This dialect with what one replica has told. Replicas that told the same share it."""
        if facts not in self._by_facts:
            self._by_facts[facts] = informed = copy(self)
            informed.facts = facts
        return self._by_facts[facts]

    @property
    def adds_suffix(self) -> bool:
        """Whether the backend appends an EOS to a text prompt, where the tokenizer has one."""
        return self.facts.prefix != ()

    def with_one_prefix(self, text: str) -> str:
        """The text to send, so that the prompt starts with its BOS or other prefix just once."""
        wanted = self.tokenizer.spell(self.tokenizer.prefix)
        added = wanted if self.facts.prefix is None else self.tokenizer.spell(self.facts.prefix)
        return (wanted + text.removeprefix(wanted)).removeprefix(added)

    @property
    def adapter_problems(self) -> dict[str, str]:
        """The adapters of the settings that this backend cannot serve, each with the reason."""
        adapters = (Adapter(*lora, 0, _is_here(lora.folder)) for lora in self.served.lora)
        reasons = ((a.name, self._why_missing("lora") or self._why_not(a)) for a in adapters)
        return {
            name: f"The adapter {name} cannot be served: {why}." for name, why in reasons if why
        }

    def max_scored_tokens(self, logits: str) -> int | None:
        """For how many tokens an output of logits fits in --max-logits-mib, if that applies."""
        return None

    def add_weights(self, encoded: EncodedRequest, adapter: Adapter) -> None:
        """Read an adapter's weights into a request. This is slow, so call it on a thread."""
        try:
            weights = read_weights(Path(adapter.folder or ""))
        except SetupError:
            weights = None
        if not weights or weights.task_id() != adapter.task_id:
            raise BackendUnavailable(
                f"The files of the adapter {adapter.name} have changed since the gateway loaded "
                "them. It must be reloaded or restarted."
            )
        tensor = weights.weights_tensor(NUMPY_TYPES[self.signature.inputs["lora_weights"]])
        self.signature.add_input(encoded.request, "lora_weights", tensor)
        self.signature.add_input(encoded.request, "lora_config", weights.config_tensor())

    def encode(self, backend_request: BackendRequest) -> EncodedRequest:
        """Build the gRPC messages for a request. Raises if it needs a feature the model lacks."""
        request = backend_request.request
        for name, why in self.missing.items():
            if ABILITIES[name].is_needed_by(request):
                raise _unsupported(request.field_names.get(name, name), why)
        if request.adapter and (reason := self._why_not(request.adapter)):
            raise _unsupported(f"The adapter {request.adapter.name}", reason)
        if request.rules.end_id is not None and "end_id" not in self.signature.inputs:
            raise _unsupported("end_id", "its Triton config has no input end_id")
        # In a fleet of two releases, this makes the request go to a replica of the other one.
        if (grammar := request.grammar) and (grammar.safe_for or math.inf) < self.grammar_engine:
            raise _unsupported(grammar.field_name, "it was prepared for another backend")
        encoded = self._encode(backend_request)
        if self.signature.decoupled:
            return encoded
        read = encoded.read

        def read_only_response(response: Response) -> Chunk:
            response.final = True  # Triton flags a final response only for a decoupled model.
            return read(response)

        return replace(encoded, read=read_only_response)

    @abstractmethod
    def _encode(self, backend_request: BackendRequest) -> EncodedRequest: ...

    def _text_input(self, request: Request) -> str:
        """A request's prompt, for a backend that tokenizes it and may add the BOS itself."""
        text = for_text_backend(request.prompt_text or "")
        if self.tokenizer.has_prefix(request.prompt_ids):
            return self.with_one_prefix(text)
        if self.facts.prefix != ():
            name = request.field_names.get("token_id_prompts", "A prompt with no BOS")
            raise _unsupported(name, self.missing["token_id_prompts"])
        return text

    def _special_token_stops(self, request: Request) -> list[str]:
        """The stops that have a special token, which is left out of a backend's text.

        Those with an end id do not count, since the generation ends there anyway.
        """
        special = self.tokenizer.special_ids.difference(self.tokenizer.end_ids)
        return [s for s in request.rules.stop if not special.isdisjoint(self.tokenizer.encode(s))]

    def _refuse_special_token_stops(self, request: Request) -> None:
        for stop in self._special_token_stops(request):
            reason = f"it has a special token, which {self.title} leaves out of its output"
            raise _unsupported(f"The stop {quoted(stop)}", reason)

    def _why_missing(self, ability: str) -> str | None:
        """The reason that this model lacks an ability, or None if it has it."""
        if (inputs := self.supports.get(ability)) is None:
            return f"{self.title} {ABILITIES[ability].if_missing}"
        if inputs and not self.signature.inputs.keys() & inputs:
            return f"its Triton config has no input {inputs[0]}"
        return None

    def _why_not(self, adapter: Adapter) -> str | None:
        """The reason that this backend, which has adapters, cannot serve this one."""
        if self.takes_adapter_weights and not adapter.is_local:
            return f"{self.title} needs its weights, and the gateway cannot find its --lora folder"
        return None

    def _why_no_streaming(self) -> Problem | None:
        """The reason that this model cannot stream, or None if it can."""
        if self.signature.decoupled:
            return None
        return Problem(
            "Triton's model is not decoupled, so each reply comes in one burst",
            "To stream, set decoupled to true in its config.",
        )


def spellings(bad_words: Iterable[str]) -> list[str]:
    """Each bad word with and without a leading space, because backends ban exact token ids."""
    bare = [word.removeprefix(" ") for word in bad_words]
    return list(dict.fromkeys(text for word in bare for text in (word, f" {word}") if text))


def _is_here(folder: str | None) -> bool:
    return bool(folder and Path(folder).expanduser().exists())


def _unsupported(field_name: str, reason: str | None) -> InvalidRequest:
    return InvalidRequest(f"{field_name} is not supported by this model: {reason}.")
