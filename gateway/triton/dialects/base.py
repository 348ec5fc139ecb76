"""The interface between the gateway and one kind of Triton model, which is called a dialect."""

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from gateway import request_context
from gateway.config.settings import BackendSettings, ModelSettings
from gateway.errors import Unsupported, quoted
from gateway.request import (
    Adapter,
    EmbedRequest,
    GenerateRequest,
    GrammarEngine,
    Ids,
    Request,
    ScoreRequest,
)
from gateway.stream import Stream
from gateway.tokenizer import Tokenizer
from gateway.tokenizer.escaping import for_text_backend
from gateway.triton.dialects.abilities import ABILITIES, NEEDED_BY_KIND
from gateway.triton.facts import Facts
from gateway.triton.responses import Response
from gateway.triton.tensors import Signature


class BackendStops(NamedTuple):
    """The stop conditions that the backend may be sent, since they cannot end output too early."""

    end_id: int | None = None
    words: Sequence[Ids] = ()
    strings: Sequence[str] = ()

    @classmethod
    def of(cls, stream: Stream | None) -> Self:
        return cls(stream.end_id, stream.stop_words, stream.stop_strings) if stream else cls()


NO_STOPS = BackendStops()


@dataclass(frozen=True, slots=True)
class EncodedRequest:
    """One generation as gRPC messages for a particular model, with the reader of its responses."""

    request: Any
    # The message that ends the generation early, with the request id left blank. None if the model
    # has no input named `stop`.
    stop_request: Any | None
    # Reads a `Response`, or if the request `is_shared`, one update of the token protocol.
    read: Callable[[Any], Any]
    stop_words: Sequence[Ids] = ()  # The sequences of token ids on which the backend must end.
    tokens_per_response: int = 1  # How many tokens the backend may generate before it responds.
    has_logits: bool = False  # Whether responses carry logits, and so are parsed on a thread.
    is_shared: bool = False  # Whether it goes on a `SharedRpc`, and not on an `Rpc` of its own.


@dataclass(frozen=True, slots=True)
class Problem:
    """Something wrong with a deployment, and what its operator can do about it."""

    cause: str
    fix: str
    # Whether the problem is inherent to this kind of Triton model, whatever its config.
    is_by_design: bool = False


class Dialect(ABC):
    """Encodes requests for one kind of Triton model, and knows which features it supports."""

    name: ClassVar[str]
    title: ClassVar[str]  # What error messages call this backend.
    # The input tensors by which a Triton model is recognised as being of this kind.
    identified_by: ClassVar[set[str]]
    # The features that this backend supports. If a feature lists input tensors, the model must
    # declare one of them. Several names are one input that was renamed, newest first.
    supports: ClassVar[dict[str, list[str]]]
    takes_stops: ClassVar[bool] = True
    generates = True  # False for a model that is known to have only embeddings.
    # Whether the backend gets an adapter's weights from the gateway, and not from its own disk.
    takes_adapter_weights: ClassVar[bool] = False

    def __init__(
        self, signature: Signature, tokenizer: Tokenizer, settings: BackendSettings
    ) -> None:
        self.signature, self.tokenizer, self.settings = signature, tokenizer, settings
        # The `check` command has no model-serving settings, so it gets their defaults.
        self.served = settings if isinstance(settings, ModelSettings) else ModelSettings()
        self.streaming_problem = problem = self._why_no_streaming()
        self.streams = problem is None
        # The features that this model lacks, each with the reason.
        self.missing = {name: why for name in ABILITIES if (why := self._why_missing(name))}
        self.abilities = [name for name in ABILITIES if name not in self.missing]
        if self.streams:
            self.abilities.insert(0, "streaming")
        self.warnings = [f"{problem.cause}. {problem.fix}"] if problem else []
        self.facts = Facts()
        self._by_facts: dict[Facts, Dialect] = {}

    @property
    def grammar_engine(self) -> GrammarEngine:
        return GrammarEngine.XGRAMMAR

    @property
    @abstractmethod
    def release(self) -> str:
        """The backend's version, as closely as its declared tensors reveal it."""

    @property
    def takes_end_id(self) -> bool:
        return "end_id" in self.signature.inputs

    @property
    def can_stop(self) -> bool:
        """Whether a generation can be ended early without cancelling its RPC."""
        return "stop" in self.signature.inputs

    def can_resume(self, request: GenerateRequest) -> bool:
        """Whether the backend can continue a failed stream from its prompt and output so far."""
        return False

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
        """A copy of this dialect with a replica's measured `Facts`. Equal facts share one copy."""
        if facts == self.facts:
            return self
        if facts not in self._by_facts:
            self._by_facts[facts] = informed = copy(self)
            informed.facts = facts
        return self._by_facts[facts]

    @property
    def adds_suffix(self) -> bool:
        """Whether the backend appends an EOS to a text prompt, where the tokenizer has one."""
        return self.facts.prefix != ()

    def with_one_prefix(self, text: str) -> str:
        """Adjust a text prompt so that the model gets its BOS or other prefix exactly once."""
        wanted = self.tokenizer.spell(self.tokenizer.prefix)
        added = wanted if self.facts.prefix is None else self.tokenizer.spell(self.facts.prefix)
        return (wanted + text.removeprefix(wanted)).removeprefix(added)

    @property
    def adapter_problems(self) -> dict[str, str]:
        """The configured LoRA adapters that this backend cannot serve, each with the reason."""
        adapters = (Adapter(*lora, 0, _is_here(lora.folder)) for lora in self.served.lora)
        reasons = ((a.name, self.missing.get("lora") or self._why_not(a)) for a in adapters)
        return {
            name: f"The adapter {name} cannot be served: {why}." for name, why in reasons if why
        }

    def max_scored_tokens(self, logits: str) -> int | None:
        """How many tokens' logits fit in --max-logits-mib, or None if that limit does not apply."""
        return None

    def check(self, request: Request) -> None:
        """Raise `InvalidRequest` if this model cannot serve a request. This encodes nothing."""
        if isinstance(request, GenerateRequest):
            self._check_generation(request)
        elif (ability := NEEDED_BY_KIND[type(request)]) in self.missing:
            raise unsupported(ability, self.missing[ability])
        if request.cache_salt and "cache_salt" in self.missing:
            raise unsupported("cache_salt", self.missing["cache_salt"])
        if request.adapter and (why := self.missing.get("lora") or self._why_not(request.adapter)):
            raise unsupported(f"The adapter {request.adapter.name}", why)

    def encode(self, request: Request, stops: BackendStops = NO_STOPS) -> EncodedRequest:
        """Check a request, and build its gRPC messages."""
        self.check(request)
        if isinstance(request, GenerateRequest):
            encoded = self._encode(request, stops)
        elif isinstance(request, ScoreRequest):
            encoded = self._encode_scoring(request)
        else:
            encoded = self._encode_embedding(request)
        # The request id has a random part, because Triton cancels by id and no client may cancel
        # another's generation. TensorRT-LLM v0.9 needs an id that starts with a letter.
        owner = request_context.current().id or "gateway-probe"
        encoded.request.id = f"g{secrets.token_hex(8)}-{owner}"
        if self.signature.decoupled:
            return encoded
        read = encoded.read

        def read_only_response(response: Response) -> Any:
            response.final = True  # Triton flags a final response only for a decoupled model.
            return read(response)

        return replace(encoded, read=read_only_response)

    @abstractmethod
    def _encode(self, request: GenerateRequest, stops: BackendStops) -> EncodedRequest: ...

    def _encode_scoring(self, request: ScoreRequest) -> EncodedRequest:
        raise NotImplementedError("A dialect that has prompt_logprobs overrides this.")

    def _encode_embedding(self, request: EmbedRequest) -> EncodedRequest:
        raise NotImplementedError("A dialect that has embeddings overrides this.")

    def _check_generation(self, request: GenerateRequest) -> None:
        for ability, why in self.missing.items():
            if ABILITIES[ability].is_needed_by(request):
                raise unsupported(ability, why)
        if request.rules.end_id is not None and not self.takes_end_id:
            raise unsupported("end_id", "its Triton config has no input end_id")
        # Replicas may run different releases, and a grammar may be safe only for another's
        # compiler.
        if (grammar := request.grammar) and (grammar.safe_for or math.inf) < self.grammar_engine:
            raise unsupported(grammar.field_name, "it was prepared for another backend")
        would_add_prefix = "token_id_prompts" in self.missing and self.facts.prefix != ()
        if would_add_prefix and not self.tokenizer.has_prefix(request.prompt_ids):
            raise unsupported("token_id_prompts", self.missing["token_id_prompts"])

    def _text_input(self, request: GenerateRequest) -> str:
        """A request's prompt, for a backend that tokenizes it and may add the BOS itself."""
        text = for_text_backend(request.prompt_text or "")
        return self.with_one_prefix(text) if self.tokenizer.has_prefix(request.prompt_ids) else text

    def _special_token_stops(self, request: GenerateRequest) -> list[str]:
        """The stop strings that contain a special token, which a backend leaves out of its text.

        An end-of-sequence token does not count, since the generation ends there anyway.
        """
        special = self.tokenizer.special_ids.difference(self.tokenizer.end_ids)
        return [s for s in request.rules.stop if not special.isdisjoint(self.tokenizer.encode(s))]

    def _refuse_special_token_stops(self, request: GenerateRequest) -> None:
        for stop in self._special_token_stops(request):
            reason = f"it has a special token, which {self.title} leaves out of its output"
            raise unsupported(f"The stop {quoted(stop)}", reason)

    def _why_missing(self, ability: str) -> str | None:
        """The reason that this model lacks an ability, or None if it has it."""
        if (inputs := self.supports.get(ability)) is None:
            return f"{self.title} {ABILITIES[ability].if_missing}"
        if inputs and not self.signature.inputs.keys() & inputs:
            return f"its Triton config has no input {inputs[0]}"
        return None

    def _why_not(self, adapter: Adapter) -> str | None:
        """Why this backend cannot serve a particular LoRA adapter, or None if it can."""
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


def unsupported(subject: str, reason: str) -> Unsupported:
    return Unsupported(subject, f"is not supported by this model: {reason}.")
