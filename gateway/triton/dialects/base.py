"""The interface between the gateway and one kind of Triton model, which is called a dialect."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from gateway.errors import InvalidRequest
from gateway.request import FinishReason, Ids, Request
from gateway.tokenizer import Tokenizer
from gateway.triton.responses import Response
from gateway.triton.tensors import Signature


class Ability(NamedTuple):
    """A feature that only some backends have."""

    is_needed_by: Callable[[Request], object]
    if_missing: str  # Completes the sentence "This backend ...".


# `/info` lists a model's abilities by these names.
ABILITIES = {
    "token_id_prompts": Ability(
        lambda request: request.prompt_text is None, "takes only text, and adds the BOS itself"
    ),
    "stop_token_ids": Ability(
        lambda request: request.rules.stop_token_sequences, "returns text without token ids"
    ),
    "min_new_tokens": Ability(
        lambda request: request.rules.min_new_tokens, "has no minimum output length"
    ),
    "ignore_eos": Ability(lambda request: request.rules.ignore_eos, "always ends at EOS"),
    "special_tokens": Ability(
        lambda request: request.rules.marked_ids or not request.rules.skip_special_tokens,
        "leaves special tokens, such as tool-call markers, out of its output",
    ),
    "sampling": Ability(lambda request: request.sampling, "has only greedy decoding"),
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
    "logprobs": Ability(lambda request: request.logprobs, "returns no log probabilities"),
    "grammar": Ability(lambda request: request.grammar, "has no guided decoding"),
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


@dataclass(slots=True)
class TextChunk:
    """The new text in one response, with the backend's finish reason and counts if it has them."""

    text: bytes
    final: bool
    reason: FinishReason | None = None
    tokens: int | None = None
    prompt_tokens: int | None = None


Chunk = IdChunk | TextChunk


@dataclass(frozen=True, slots=True)
class EncodedRequest:
    """One generation as gRPC messages for a particular model, with the reader of its responses."""

    request: Any
    # The message that ends the generation early, with the request id left blank. None if the model
    # has no input named `stop`.
    stop_request: Any | None
    read: Callable[[Response], Chunk]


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
    # Whether the backend decodes streamed tokens one by one, which can lose spaces and characters.
    decodes_each_token_alone: ClassVar[bool] = False

    def __init__(self, signature: Signature, tokenizer: Tokenizer) -> None:
        self.signature, self.tokenizer = signature, tokenizer
        self.streams = signature.decoupled
        self.abilities = [name for name in ABILITIES if not self._why_missing(name)]
        if self.streams:
            self.abilities.insert(0, "streaming")

    @property
    @abstractmethod
    def release(self) -> str:
        """The backend's version, as closely as its declared tensors reveal it."""

    def encode(self, backend_request: BackendRequest) -> EncodedRequest:
        """Build the gRPC messages for a request. Raises if it needs a feature the model lacks."""
        request = backend_request.request
        for name, ability in ABILITIES.items():
            if ability.is_needed_by(request) and name not in self.abilities:
                raise _unsupported(request.field_names.get(name, name), self._why_missing(name))
        if request.rules.end_id is not None and "end_id" not in self.signature.inputs:
            raise _unsupported("end_id", "its Triton config has no input end_id")
        encoded = self._encode(backend_request)
        if self.streams:
            return encoded

        def read_only_response(response: Response) -> Chunk:
            response.final = True  # Triton flags a final response only for a decoupled model.
            return encoded.read(response)

        return replace(encoded, read=read_only_response)

    @abstractmethod
    def _encode(self, backend_request: BackendRequest) -> EncodedRequest: ...

    def _why_missing(self, ability: str) -> str | None:
        """The reason that this model lacks an ability, or None if it has it."""
        if (inputs := self.supports.get(ability)) is None:
            return f"{self.title} {ABILITIES[ability].if_missing}"
        if inputs and not self.signature.inputs.keys() & inputs:
            return f"its Triton config has no input {inputs[0]}"
        # TensorRT-LLM declares the guide's inputs even when guided decoding is off. It is off if
        # the parameter guided_decoding_backend is empty or an unfilled template variable.
        backend = self.signature.parameters.get("guided_decoding_backend")
        if ability == "grammar" and backend is not None and backend[:2] in ("", "${"):
            return "its Triton config does not set guided_decoding_backend"
        return None


def _unsupported(field_name: str, reason: str | None) -> InvalidRequest:
    return InvalidRequest(f"{field_name} is not supported by this model: {reason}.")
