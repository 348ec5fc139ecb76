"""The messages of the token protocol, which docs/token-protocol.md describes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import orjson
from tritonclient.grpc import service_pb2

from gateway.errors import (
    AdapterRefused,
    BackendError,
    BackendUnavailable,
    EngineDead,
    GatewayError,
    InvalidRequest,
    PromptTooLong,
    SetupError,
)
from gateway.triton import errors
from gateway.triton.tensors import packed

VERSION = 1
REQUEST_INPUT = "gateway_request"  # The input tensor by which a model shows that it speaks this.
DESCRIPTION_PARAMETER = "gateway_description"
# One entry of a response's `updates`. The name keeps it apart from a generation's `Update`.
Report = dict[str, Any]

# The error for each of the protocol's codes. Any other code is a fault of the backend.
ERRORS: dict[str, tuple[type[GatewayError], str]] = {
    "invalid_request": (InvalidRequest, "The model refused the request: {message}"),
    "invalid_image": (
        InvalidRequest,
        "The model's image processor refused an image. It may be too small or too large, or too "
        "long for its width.",
    ),
    "unknown_adapter": (AdapterRefused, "The backend has not loaded this adapter."),
    "wrong_version": (BackendUnavailable, "Triton's model has just been replaced. Try again."),
    "engine_dead": (
        EngineDead,
        "The inference engine behind Triton has crashed. Try again shortly.",
    ),
}


class Description(NamedTuple):
    """What a model says of itself. docs/token-protocol.md explains each field."""

    engine: str
    name: str
    context_size: int
    vocabulary_size: int
    end_ids: list[int]
    sample: dict[str, Any]
    adapters: list[str]
    guide_library: str | None
    max_top_logprobs: int
    max_images: int
    generates: bool
    embeds: bool
    caches_prefixes: bool

    @classmethod
    def read(cls, fields: dict[str, Any]) -> Self:
        """Read a description. Raises if the model speaks another version of the protocol."""
        if (version := fields["version"]) != VERSION:
            raise SetupError(
                f"Triton's model speaks version {version} of the token protocol, and this gateway "
                f"version {VERSION}: "
                + (
                    "upgrade the gateway."
                    if version > VERSION
                    else "update the model with `triton-gateway init DIR --force`, and reload it."
                )
            )
        return cls(*(fields[name] for name in cls._fields))


def is_spoken_by(config: Any) -> bool:
    """Whether a Triton config is that of a model which speaks the token protocol."""
    return any(tensor.name == REQUEST_INPUT for tensor in config.input)


def message(
    model: str, fields: dict[str, Any], prompt_ids: Sequence[int] = (), images: Sequence[str] = ()
) -> Any:
    """A gRPC request. Fields that are None are left out."""
    request = service_pb2.ModelInferRequest(model_name=model)
    given = {name: value for name, value in fields.items() if value is not None}
    text = orjson.dumps(given | {"version": VERSION}, option=orjson.OPT_NON_STR_KEYS).decode()
    inputs: list[tuple[str, str, Sequence[Any]]] = [
        (REQUEST_INPUT, "BYTES", [text]),
        ("prompt_ids", "INT32", prompt_ids),
        ("images", "BYTES", images),
    ]
    for name, datatype, values in inputs:
        if values:
            request.inputs.add(name=name, datatype=datatype, shape=[len(values)])
            request.raw_input_contents.append(packed(values, datatype))
    return request


def reports_in(data: bytes) -> list[Report]:
    """The updates in a serialized response. An error of Triton's own becomes one too."""
    response = service_pb2.ModelStreamInferResponse.FromString(data)
    if response.error_message:
        request_id, text = response.infer_response.id, response.error_message
        return [{"id": request_id, "finish": "error", "triton_error": text}]
    tensors = response.infer_response.raw_output_contents
    reports: list[Report] = orjson.loads(memoryview(tensors[0])[4:]) if tensors else []
    return reports


def error_in(report: Report, context_size: int) -> GatewayError:
    """The error to show the client for a request that was aborted, or ended with an error code."""
    if "triton_error" in report:
        return errors.reported(report["triton_error"])
    if report["finish"] == "aborted":
        return BackendUnavailable("Triton has stopped serving the model. Try again shortly.")
    code, detail = report["error"]["code"], str(report["error"]["message"])[:300]
    if code == "prompt_too_long":
        too_long = f"The prompt is too long for this model's {context_size}-token context."
        return PromptTooLong(f"{too_long} {detail} Shorten it.", limit=context_size - 1)
    kind, text = ERRORS.get(
        code, (BackendError, "Triton's model had an error. Its log has the cause.")
    )
    return kind(text.format(message=detail))
