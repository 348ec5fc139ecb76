from functools import partial
from typing import Any, NotRequired

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict

from gateway.api.http import openapi
from gateway.api.http.context import AppContext
from gateway.api.http.encoding import event
from gateway.api.http.errors import Error, error_body
from gateway.api.http.responder import Responder, Result
from gateway.api.v2.params import body_schema, read_parameters
from gateway.errors import GatewayError, UnknownModel
from gateway.generation.generation import Ending, Generation
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.request import FinishReason
from gateway.stream import Finish, Token

USUAL_NAMES = {"ensemble", "tensorrt_llm_bls", "vllm_model"}


class Output(TypedDict):
    id: NotRequired[str]
    model_name: str
    model_version: str
    text_output: str
    finish_reason: NotRequired[FinishReason]
    num_input_tokens: NotRequired[int]
    num_output_tokens: NotRequired[int]


class TritonResponder(Responder):
    def __init__(
        self, models: ModelRegistry, body: dict[str, Any], name: str, version: str, stream: bool
    ) -> None:
        model, self.stream = _model_for(models, name), stream
        self._parameters = parameters = read_parameters(body)
        self.generations = [Generation(model, parameters.to_request(model))]
        self._name, self._version = name, version
        self._echo = "" if parameters.exclude_input_in_output else parameters.text_input

    def events(self, position: int, tokens: list[Token], ending: Ending | None) -> bytes:
        finish = ending if isinstance(ending, Finish) else None
        events = [
            event(self._output(token.text, finish if count == len(tokens) else None))
            for count, token in enumerate(tokens, 1)
        ]
        return b"".join(events) + (
            event(error_body(ending)) if isinstance(ending, GatewayError) else b""
        )

    def body(self, results: list[Result]) -> Output:
        [result] = results
        return self._output(
            result.text, result.ending if isinstance(result.ending, Finish) else None
        )

    def _output(self, text: str, finish: Finish | None) -> Output:
        output = Output(
            model_name=self._name, model_version=self._version, text_output=self._echo + text
        )
        self._echo = ""
        if self._parameters.id is not None:
            output["id"] = self._parameters.id
        if finish:
            output["finish_reason"] = finish.reason
            if self._parameters.return_num_input_tokens:
                output["num_input_tokens"] = finish.prompt_tokens
            if self._parameters.return_num_output_tokens:
                output["num_output_tokens"] = finish.generated_tokens
        return output


def _model_for(models: ModelRegistry, name: str) -> Model:
    """A caller of `ensemble` keeps that name when the gateway goes to the engine behind it."""
    try:
        return models.named(name)
    except UnknownModel:
        only, *others = models
        if name in USUAL_NAMES and not others:
            return only
        raise


def routes(context: AppContext) -> APIRouter:
    router = APIRouter(prefix="/v2/models", tags=["Triton"])
    body = openapi.request_body(body_schema(), {"text_input": "1, 2, 3, 4,", "max_tokens": 20})
    events: dict[int | str, Any] = {200: {"content": openapi.event_stream(Output | Error)}}
    whole = partial(
        router.post, response_model=Output, responses=openapi.errors(), openapi_extra=body
    )
    streamed = partial(
        router.post,
        response_class=Response,
        responses=events | openapi.errors(),
        openapi_extra=body,
    )

    async def reply(request: Request, name: str, stream: bool) -> Response:
        version = str(request.path_params.get("version", 1))
        return await context.reply(
            request, partial(TritonResponder, name=name, version=version, stream=stream)
        )

    # The routes with a version come first, since a name may hold slashes.
    @whole("/{name:path}/versions/{version:int}/generate")
    async def generate_with_version(request: Request, name: str, version: int) -> Response:
        return await reply(request, name, stream=False)

    @streamed("/{name:path}/versions/{version:int}/generate_stream")
    async def generate_stream_with_version(request: Request, name: str, version: int) -> Response:
        return await reply(request, name, stream=True)

    @whole("/{name:path}/generate")
    async def generate(request: Request, name: str) -> Response:
        """Triton's generate extension, with our finish reason."""
        return await reply(request, name, stream=False)

    @streamed("/{name:path}/generate_stream")
    async def generate_stream(request: Request, name: str) -> Response:
        """The same, with an event for each token."""
        return await reply(request, name, stream=True)

    return router
