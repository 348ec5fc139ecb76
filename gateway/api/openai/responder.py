"""What a completion and a chat have in common: the envelope, usage, errors and `[DONE]`."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar

from gateway.api.http.encoding import event
from gateway.api.http.errors import openai_error_body
from gateway.api.http.responder import Responder, Result
from gateway.api.openai import responses
from gateway.api.openai.params import Parameters
from gateway.errors import GatewayError
from gateway.generation.generation import Ending, Generation
from gateway.model.model import Model
from gateway.request import Request
from gateway.stream import Finish, Token

DONE = b"data: [DONE]\n\n"
IMPOSSIBLE = -9999.0  # OpenAI's own stand-in for a log probability of minus infinity.


class Choice(ABC):
    """One generation, as an entry of `choices`."""

    def __init__(self, model: Model, index: int, request: Request) -> None:
        self.model, self.index, self.request = model, index, request

    def opening(self) -> list[Any]:
        """The chunks that come before any token's."""
        return []

    @abstractmethod
    def chunks(self, tokens: list[Token], ending: Ending | None) -> Iterator[Any]: ...

    @abstractmethod
    def whole(self, tokens: list[Token], finish: Finish) -> Any: ...

    def scored(self, tokens: list[Token], finish: Finish | None) -> list[tuple[bytes, float]]:
        """Each token's own bytes, whatever text it released. The end of text is no token."""
        counted = tokens[:-1] if finish and finish.reason == "eos_token" else tokens
        return [
            (self.model.tokenizer.piece(token.id), max(token.logprob, IMPOSSIBLE))
            for token in counted
            if token.logprob is not None
        ]


def finish_reason(finish: Finish) -> responses.FinishReason:
    return "length" if finish.reason == "length" else "stop"


def stop_reason(finish: Finish) -> responses.StopReason:
    stop = finish.matched_stop
    return (stop[0] if len(stop) == 1 else list(stop)) if isinstance(stop, tuple) else stop


class OpenAiResponder(Responder):
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # Unstreamed, and streamed.

    def __init__(self, model: Model, parameters: Parameters, choices: Sequence[Choice]) -> None:
        self.stream = parameters.stream
        self.generations = [Generation(model, choice.request) for choice in choices]
        self._choices = choices
        self._finishes: dict[int, Finish] = {}
        self._n, self._opened = parameters.n, False
        self._envelope: responses.Envelope[Any] = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.objects[self.stream],
            "created": int(time.time()),
            "model": parameters.model or model.names[0],
            "choices": [],
        }
        if self.stream and parameters.stream_options.include_usage:
            self._envelope["usage"] = None

    def events(self, position: int, tokens: list[Token], ending: Ending | None) -> bytes:
        chunks = self._choices[position].chunks(tokens, ending)
        if tokens and not self._opened:
            # All at once, because the SDK's stream helper fails unless choices first come in order.
            chunks = chain(*(choice.opening() for choice in self._choices), chunks)
            self._opened = True
        parts = []
        for chunk in chunks:
            self._envelope["choices"] = [chunk]
            parts.append(event(self._envelope))
        events = b"".join(parts)
        if ending is None:
            return events
        if isinstance(ending, GatewayError):
            return events + event(openai_error_body(ending))
        self._finishes[position] = ending
        if len(self._finishes) < len(self._choices):
            return events
        usage = self._envelope | {"choices": [], "usage": self._usage()}
        return events + event(usage) * ("usage" in self._envelope) + DONE

    def body(self, results: list[Result]) -> responses.Envelope[Any]:
        self._finishes = {
            n: r.ending for n, r in enumerate(results) if isinstance(r.ending, Finish)
        }
        parts = zip(self._choices, results, self._finishes.values(), strict=True)
        choices = [choice.whole(result.tokens, finish) for choice, result, finish in parts]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def _usage(self) -> responses.Usage:
        generated = sum(finish.generated_tokens for finish in self._finishes.values())
        # A prompt counts once, however many choices it has.
        prompts = sum(f.prompt_tokens for n, f in self._finishes.items() if n % self._n == 0)
        usage: responses.Usage = {
            "prompt_tokens": prompts,
            "completion_tokens": generated,
            "total_tokens": prompts + generated,
        }
        if self._choices[0].model.settings.reasoning_parser:
            thought = sum(finish.reasoning_tokens for finish in self._finishes.values())
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return usage
