"""What the gateway needs of any kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from gateway.errors import InvalidRequest
from gateway.request import FinishReason, Ids, Request
from gateway.tokenizer import Tokenizer
from gateway.triton.responses import Response
from gateway.triton.tensors import Signature

# Each ability, and whether a request needs it.
ABILITIES: dict[str, Callable[[Request], object]] = {
    "token_id_prompts": lambda request: request.prompt_text is None,
    "stop_token_ids": lambda request: request.rules.stop_token_sequences,
    "min_new_tokens": lambda request: request.rules.min_new_tokens,
    "ignore_eos": lambda request: request.rules.ignore_eos,
    "special_tokens": lambda request: (
        request.rules.marked_ids or not request.rules.skip_special_tokens
    ),
    "sampling": lambda request: request.sampling,
    "repetition_penalty": lambda request: request.repetition_penalty,
    "presence_penalty": lambda request: request.presence_penalty,
    "frequency_penalty": lambda request: request.frequency_penalty,
    "bad_words": lambda request: request.bad_words,
    "logprobs": lambda request: request.logprobs,
    "grammar": lambda request: request.grammar,
}
IN_OTHER_WORDS = {
    "token_id_prompts": "a prompt of token ids, or one without its BOS (add_special_tokens)",
    "stop_token_ids": "stop_token_ids or stop_token_sequences",
    "min_new_tokens": "min_new_tokens (min_tokens)",
    "special_tokens": "skip_special_tokens set to false, or tool calls that special tokens mark",
}


@dataclass(frozen=True, slots=True)
class BackendRequest:
    """A request, with what the backend may be told about its end."""

    id: str
    request: Request
    end_id: int | None
    stop_words: Sequence[Ids]
    stop_strings: Sequence[str]


@dataclass(slots=True)
class IdChunk:
    ids: Sequence[int]
    logprobs: Sequence[float] | None = None
    final: bool = False
    whole: bool = False  # The only response, from a model that does not stream.


@dataclass(slots=True)
class TextChunk:
    """New text, with what else the backend says of it."""

    text: bytes
    final: bool
    reason: FinishReason | None = None
    tokens: int | None = None
    prompt_tokens: int | None = None


Chunk = IdChunk | TextChunk


@dataclass(frozen=True, slots=True)
class EncodedRequest:
    """One generation in a model's own terms."""

    request: Any
    stop_request: Any | None  # All but its id. None if the model takes none.
    read: Callable[[Response], Chunk]


class Dialect(ABC):
    name: ClassVar[str]
    identified_by: ClassVar[set[str]]
    # What it can do. An ability with inputs needs one of them; the newest name comes first.
    can: ClassVar[dict[str, list[str]]]
    takes_stops: ClassVar[bool] = True
    resumes: ClassVar[bool] = False  # It can go on from a prompt plus what was generated.
    decodes_piecewise: ClassVar[bool] = False

    def __init__(self, signature: Signature, tokenizer: Tokenizer) -> None:
        self.signature, self.tokenizer = signature, tokenizer
        self.streams = signature.decoupled
        self.abilities = ["streaming"] * self.streams + [n for n in ABILITIES if not self._lack(n)]

    @property
    @abstractmethod
    def release(self) -> str:
        """As far as the tensors show it."""

    def exchange(self, job: BackendRequest) -> EncodedRequest:
        for ability, needs in ABILITIES.items():
            if needs(job.request) and ability not in self.abilities:
                asked = IN_OTHER_WORDS.get(ability, ability)
                raise InvalidRequest(f"This model cannot take {asked}: {self._lack(ability)}.")
        if job.request.rules.end_id is not None and "end_id" not in self.signature.inputs:
            raise InvalidRequest(
                "This model cannot take an end_id of its own: it lacks that input."
            )
        exchange = self._exchange(job)
        if self.streams:
            return exchange

        def read_the_only(response: Response) -> Chunk:
            response.final = True
            return exchange.read(response)

        return replace(exchange, read=read_the_only)

    @abstractmethod
    def _exchange(self, job: BackendRequest) -> EncodedRequest: ...

    def _lack(self, ability: str) -> str | None:
        if (inputs := self.can.get(ability)) is None:
            return f"the {self.name} dialect has no way to"
        if inputs and not self.signature.inputs.keys() & inputs:
            return f"it lacks the input {inputs[0]}"
        # The tensors are declared even where guides are off, which only this parameter shows.
        backend = self.signature.parameters.get("guided_decoding_backend", "not said")
        if ability == "grammar" and (not backend or backend.startswith("${")):
            return "its config has no guided_decoding_backend"
        return None
