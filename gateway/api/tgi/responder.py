"""One call of `/generate`: from its body to generations, and from their tokens to its reply."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gateway.api.http.encoding import event
from gateway.api.http.errors import Error, error_body
from gateway.api.http.responder import Responder, Result
from gateway.api.params.fields import MAX_GENERATIONS
from gateway.api.tgi import responses
from gateway.api.tgi.params import Parameters, read_parameters
from gateway.errors import GatewayError, InvalidRequest, UnknownModel
from gateway.generation.generation import Ending, Generation
from gateway.model.registry import ModelRegistry
from gateway.stream import Finish, Token


class Member:
    """One request of a call. `position` is its place in `requests`, if it came in that."""

    def __init__(
        self, models: ModelRegistry, parameters: Parameters, position: int | None, streamed: bool
    ) -> None:
        self.model = model = models.named(parameters.model)
        self.request = parameters.to_request(model, streamed=streamed)
        self._position = position
        self._prefix = model.text_of(parameters.inputs) if parameters.return_full_text else ""
        self._lists_tokens = parameters.details or parameters.logprobs
        self._sent = 0

    def contents(self, tokens: list[Token], ending: Ending | None) -> list[responses.Event | Error]:
        events: list[responses.Event] = [
            {"index": index, "token": _token(token), "generated_text": None, "details": None}
            for index, token in enumerate(tokens, self._sent + 1)
        ]
        self._sent += len(events)
        errors = [error_body(ending)] if isinstance(ending, GatewayError) else []
        if isinstance(ending, Finish):
            events[-1]["generated_text"] = self._prefix + ending.text
            events[-1]["details"] = self._details(ending, [])
        contents: list[responses.Event | Error] = [*events, *errors]
        if self._position is not None:
            for content in contents:
                content["request"] = self._position
        return contents

    def result(self, result: Result) -> responses.Generated | Error:
        tokens, ending = result
        if isinstance(ending, Finish):
            details = self._details(ending, tokens if self._lists_tokens else [])
            return {"generated_text": self._prefix + ending.text, "details": details}
        return error_body(ending, result.text)

    def _details(self, finish: Finish, tokens: list[Token]) -> responses.Details:
        stop, sampling = finish.matched_stop, self.request.sampling
        return {
            "finish_reason": finish.reason,
            "matched_stop": list(stop) if isinstance(stop, tuple) else stop,
            "generated_tokens": finish.generated_tokens,
            "input_length": finish.prompt_tokens,
            "seed": sampling.seed if sampling else None,
            "prefill": [],
            "tokens": list(map(_token, tokens)),
        }


class GenerateResponder(Responder):
    def __init__(
        self,
        models: ModelRegistry,
        body: dict[str, Any],
        *,
        always_stream: bool = False,
        in_list: bool = False,
    ) -> None:
        self._in_list = in_list
        requests = body.pop("requests", None)
        self.fails_as_one = requests is None
        if requests is None:
            parameters = read_parameters(body)
            self.stream = always_stream or parameters.stream
            self.members = [Member(models, parameters, None, self.stream)]
        else:
            self.members = self._read_batch(models, requests, body, always_stream)
        self.generations = [Generation(member.model, member.request) for member in self.members]

    def _read_batch(
        self, models: ModelRegistry, requests: Any, shared: dict[str, Any], always_stream: bool
    ) -> list[Member]:
        if not (isinstance(requests, list) and 1 <= len(requests) <= MAX_GENERATIONS):
            raise InvalidRequest(f"requests must be a list of 1 to {MAX_GENERATIONS} objects.")
        self.stream = read_parameters({"inputs": ""}, shared).stream or always_stream
        # Every member is read before any is tokenized, so that a mistake is refused quickly.
        parameters = []
        for position, member in enumerate(requests):
            with self.blame(position):
                if not isinstance(member, dict):
                    raise InvalidRequest('Give an object, such as {"inputs": "Hello"}.')
                parameters.append(read_parameters(member, shared))
                if parameters[-1].stream and not self.stream:
                    raise InvalidRequest("stream is for the whole call. Put it beside requests.")
        members = []
        for position, member_parameters in enumerate(parameters):
            with self.blame(position):
                members.append(Member(models, member_parameters, position, self.stream))
        return members

    @contextmanager
    def blame(self, position: int) -> Iterator[None]:
        try:
            yield
        except (InvalidRequest, UnknownModel) as error:
            raise type(error)(
                str(error) if self.fails_as_one else f"requests[{position}]: {error}"
            ) from error

    def events(self, position: int, tokens: list[Token], ending: Ending | None) -> bytes:
        return b"".join(map(event, self.members[position].contents(tokens, ending)))

    def body(self, results: list[Result]) -> Any:
        bodies = [m.result(result) for m, result in zip(self.members, results, strict=True)]
        body = bodies[0] if self.fails_as_one else responses.Results(results=bodies)
        return [body] if self._in_list else body


def _token(token: Token) -> responses.Token:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
