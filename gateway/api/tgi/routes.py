from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from gateway.api import openapi
from gateway.api.body import BodyReader
from gateway.api.encoding import json_response
from gateway.api.errors import Error
from gateway.api.reply import Reply
from gateway.api.tgi import shapes
from gateway.api.tgi.call import GenerateCall
from gateway.api.tgi.parameters import ALIASES, Parameters, read_parameters
from gateway.api.validation import MAX_GENERATIONS
from gateway.errors import InvalidRequest
from gateway.generation.admission import Admission
from gateway.generation.model import Model

MAX_TOKENS_LISTED = 200_000  # Each costs most of a kilobyte of memory.
EXAMPLE = {"inputs": "1, 2, 3, 4,", "parameters": {"max_new_tokens": 40, "stop": [" 8"]}}


def routes(model: Model, bodies: BodyReader, admission: Admission) -> APIRouter:
    router = APIRouter(tags=["Generate"])
    single, either = _body_schemas()
    events = {"content": openapi.event_stream(shapes.Event | Error)}
    generating = partial(
        router.post,
        responses={200: events, **openapi.errors()},
        openapi_extra=openapi.request_body(either, EXAMPLE),
    )

    async def reply(request: Request, always_stream: bool = False, in_list: bool = False) -> Reply:
        read = partial(GenerateCall, model, always_stream=always_stream, in_list=in_list)
        return Reply(await bodies.read(request, read), admission)

    @generating("/generate", response_model=shapes.Generated | shapes.Results)
    async def generate(request: Request) -> Response:
        """Generate text for one prompt, or for each of `requests`; with `stream`, as events."""
        return await reply(request)

    @generating("/generate_stream", response_class=Response)
    async def generate_stream(request: Request) -> Response:
        """As `/generate`, always streamed."""
        return await reply(request, always_stream=True)

    @generating("/", response_model=list[shapes.Generated | shapes.Results])
    async def generate_in_list(request: Request) -> Response:
        """As `/generate`, with an unstreamed result in a list, as Hugging Face's clients expect."""
        return await reply(request, in_list=True)

    @router.post(
        "/tokenize",
        response_model=list[shapes.InputToken],
        responses=openapi.errors("invalid_request", "too_large", "unknown_model"),
        openapi_extra=openapi.request_body(single, {"inputs": "Hello, world"}),
    )
    async def tokenize(request: Request) -> Response:
        """The tokens of a prompt, each with the span of characters that it came from."""
        return await bodies.read(request, partial(_tokenize, model))

    return router


def _tokenize(model: Model, body: dict[str, Any]) -> Response:
    parameters = read_parameters(body)
    model.check_name(parameters.model)
    if not isinstance(text := parameters.inputs, str):
        raise InvalidRequest("inputs must be text here.")
    most = max(MAX_TOKENS_LISTED, model.limits.max_input_tokens or 0)
    if model.tokenizer.tail_over(text, most):
        raise InvalidRequest(f"The text has more than {most} tokens, the most that are listed.")
    located = model.tokenizer.locate(text, add_special_tokens=parameters.add_special_tokens)
    tokens: list[shapes.InputToken] = [
        {"id": token_id, "text": text[start:stop], "start": start, "stop": stop}
        for token_id, (start, stop) in located
    ]
    if tokens and parameters.truncate:
        tokens = model.tokenizer.last_tokens(tokens, tokens[0]["id"], parameters.truncate)
    return json_response(tokens)


def _body_schemas() -> tuple[dict[str, Any], dict[str, Any]]:
    """For one request, and for one request or a batch."""
    fields = Parameters.model_json_schema()["properties"]
    fields |= {a: fields[f] | {"title": a, "description": f"As {f}."} for a, f in ALIASES.items()}
    nested = {"type": "object", "description": "Any of the same fields.", "properties": fields}
    properties = fields | {"parameters": nested}
    single = {"type": "object", "properties": properties}
    requests = {"type": "array", "items": single, "minItems": 1, "maxItems": MAX_GENERATIONS}
    return single, {"type": "object", "properties": properties | {"requests": requests}}
