"""Translating a `/generate` body into generations, and their tokens into TGI's reply format."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gateway.api.common.encoding import event, json_list
from gateway.api.common.errors import DEFAULT_ENVELOPE
from gateway.api.common.params.fields import MAX_GENERATIONS, check_echo_size
from gateway.api.common.responder import Responder, Result
from gateway.api.tgi import shapes
from gateway.api.tgi.params import GenerateParams, read_params
from gateway.errors import GatewayError, InvalidRequest, UnknownModel
from gateway.generation.update import Ending, Update
from gateway.model.registry import ModelRegistry
from gateway.request import TokenScore
from gateway.stream import Finish, Token


class BatchItem:
    """Renders one prompt's output for `/generate`. `position` is its index in a batch, or None."""

    def __init__(
        self, models: ModelRegistry, params: GenerateParams, position: int | None, streamed: bool
    ) -> None:
        self.model = model = models.named(params.model, params.lora_name)
        self.request = params.to_request(model, streamed=streamed)
        self._position, self._lists_prompt = position, params.decoder_input_details
        top = 0 if self._lists_prompt else None
        self.generation = params.generation_for(model, self.request, prompt_logprobs=top)
        self.prefix = ""
        # As in TGI, return_full_text repeats the whole prompt, even if it was truncated.
        if params.return_full_text:
            inputs = params.inputs
            self.prefix = inputs if isinstance(inputs, str) else model.echo_of(inputs, self.request)
        self._lists_tokens = params.details or params.logprobs or params.top_n_tokens
        self._tokens_sent = 0

    def event(self, token: Token, ending: Ending | None) -> shapes.Event:
        self._tokens_sent += 1
        content: shapes.Event = {
            "index": self._tokens_sent,
            "token": _token(token),
            "generated_text": None,
            "details": None,
        }
        if self.request.top_logprobs:
            content["top_tokens"] = self._top_tokens(token)
        if isinstance(ending, Finish):
            content["generated_text"] = self.prefix + ending.text
            content["details"] = self._details(ending, [])
        if self._position is not None:
            content["request"] = self._position
        return content

    def result(self, result: Result) -> Any:
        if isinstance(result.ending, GatewayError):
            return DEFAULT_ENVELOPE.body(result.ending, result.text)
        details = self._details(result.finish, result.tokens if self._lists_tokens else [])
        if self._lists_prompt:
            details["prefill"] = self._prefill(result.prompt_scores)
        if self.request.top_logprobs:
            details["top_tokens"] = json_list(map(self._top_tokens, result.tokens))
        return shapes.Generated(generated_text=self.prefix + result.finish.text, details=details)

    def _details(self, finish: Finish, tokens: list[Token]) -> shapes.Details:
        stop, sampling = finish.matched_stop, self.request.sampling
        return {
            "finish_reason": finish.reason,
            "matched_stop": list(stop) if isinstance(stop, tuple) else stop,
            "generated_tokens": finish.generated_tokens,
            "input_length": finish.prompt_tokens,
            "seed": sampling.seed if sampling else None,
            "prefill": [],
            "tokens": json_list(map(_token, tokens)),
        }

    def _prefill(self, scores: Sequence[TokenScore]) -> list[shapes.PrefillToken]:
        logprobs = [None, *(score.logprob for score in scores)]
        return [
            {"id": token_id, "text": self._spelling(token_id), "logprob": logprob}
            for token_id, logprob in zip(self.request.prompt_ids, logprobs, strict=True)
        ]

    def _top_tokens(self, token: Token) -> list[shapes.TgiToken]:
        special_ids = self.model.tokenizer.special_ids
        return [
            {"id": i, "text": self._spelling(i), "logprob": logprob, "special": i in special_ids}
            for i, logprob in token.top_logprobs
        ]

    def _spelling(self, token_id: int) -> str:
        return self.model.tokenizer.piece(token_id).decode(errors="replace")


class GenerateResponder(Responder):
    """Answers a `/generate` body, which has either one prompt or a batch in `requests`."""

    def __init__(
        self,
        models: ModelRegistry,
        body: dict[str, Any],
        *,
        always_stream: bool = False,
        in_list: bool = False,
    ) -> None:
        self.stream, self._in_list = always_stream, in_list
        requests = body.pop("requests", None)
        self._is_batch = requests is not None
        self.fails_fast = not self._is_batch
        if self._is_batch:
            self.items = self._read_batch(models, requests, body)
        else:
            params = read_params(body)
            self.stream |= params.stream
            self.items = [BatchItem(models, params, None, self.stream)]
        self.generations = [item.generation for item in self.items]

    def _read_batch(
        self, models: ModelRegistry, requests: Any, defaults: dict[str, Any]
    ) -> list[BatchItem]:
        if not (isinstance(requests, list) and 1 <= len(requests) <= MAX_GENERATIONS):
            raise InvalidRequest(f"requests must be a list of 1 to {MAX_GENERATIONS} objects.")
        self.stream |= read_params({"inputs": ""}, defaults).stream
        # Validate the whole batch before tokenizing any prompt, so a mistake is refused quickly.
        all_params = []
        for position, body in enumerate(requests):
            with self.error_context(position):
                if not isinstance(body, dict):
                    raise InvalidRequest('Give an object, such as {"inputs": "Hello"}.')
                all_params.append(read_params(body, defaults))
                if all_params[-1].stream and not self.stream:
                    raise InvalidRequest(
                        "stream applies to the whole batch. Put it beside requests."
                    )
        items = []
        for position, params in enumerate(all_params):
            with self.error_context(position):
                items.append(BatchItem(models, params, position, self.stream))
                check_echo_size("return_full_text", sum(len(item.prefix) for item in items))
        return items

    @contextmanager
    def error_context(self, position: int) -> Iterator[None]:
        try:
            yield
        except (InvalidRequest, UnknownModel) as error:
            if self._is_batch:
                error.args = (f"requests[{position}]: {error}",)
            raise

    def events(self, position: int, update: Update) -> bytes:
        item = self.items[position]
        return event(item.event(update.token, update.ending)) if update.token else b""

    def error_event(self, position: int, body: Any) -> bytes:
        return event(body | {"request": position} if self._is_batch else body)

    def body(self, results: list[Result]) -> Any:
        bodies = [item.result(result) for item, result in zip(self.items, results, strict=True)]
        body = shapes.Results(results=bodies) if self._is_batch else bodies[0]
        return [body] if self._in_list else body


def _token(token: Token) -> shapes.TgiToken:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
