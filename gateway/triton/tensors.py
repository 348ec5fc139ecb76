"""Tensors to and from their raw bytes, as a model's config declares them."""

import struct
from collections.abc import Sequence
from typing import Any

from tritonclient.grpc import model_config_pb2, service_pb2

from gateway.errors import InvalidRequest

FORMATS = {
    "BOOL": "?",
    "INT32": "i",
    "UINT32": "I",
    "INT64": "q",
    "UINT64": "Q",
    "FP16": "e",
    "FP32": "f",
}


class MalformedResponse(Exception):
    """The backend sent something that its dialect never does."""


class Signature:
    """A model's tensors. Triton refuses any input that is not just as declared."""

    def __init__(self, config: Any) -> None:
        self.model: str = config.name
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.inputs = {tensor.name: tensor for tensor in config.input}
        self.outputs = {tensor.name for tensor in config.output}
        self.parameters = {key: value.string_value for key, value in config.parameters.items()}
        self._batch_shape = [1] if config.max_batch_size else []

    def first_declared(self, *names: str) -> str:
        """This model's name for an input that has been renamed between releases."""
        return next((name for name in names if name in self.inputs), names[0])

    def declared(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Those of `inputs` that this model has."""
        return {name: value for name, value in inputs.items() if name in self.inputs}

    def is_set(self, parameter: str) -> bool:
        return self.parameters.get(parameter, "").lower() in ("true", "yes", "1", "t")

    def request(self, request_id: str, inputs: dict[str, Any], outputs: Sequence[str]) -> Any:
        """Each input is a number or text, a list of them, or a list of rows. `None` is left out."""
        message = service_pb2.ModelInferRequest(model_name=self.model, id=request_id)
        message.parameters["triton_enable_empty_final_response"].bool_param = True
        for name, value in inputs.items():
            if value is not None:
                self._add_input(message, name, value)
        for name in outputs:
            if name not in self.outputs:
                raise InvalidRequest(
                    f"This request needs the output {name}, which the model lacks."
                )
            message.outputs.add(name=name)
        return message

    def _add_input(self, message: Any, name: str, value: Any) -> None:
        if name not in self.inputs:
            raise InvalidRequest(f"This request needs the input {name}, which the model lacks.")
        values = value if isinstance(value, list | tuple) else [value]
        shape = [len(values)]
        if isinstance(values[0], list):
            shape.append(len(values[0]))
            values = [number for row in values for number in row]
        datatype = model_config_pb2.DataType.Name(self.inputs[name].data_type).removeprefix("TYPE_")
        datatype = datatype.replace("STRING", "BYTES")
        try:
            raw = _packed(values, datatype)
        except (AttributeError, KeyError, OverflowError, struct.error) as error:
            raise InvalidRequest(
                f"The model's input {name} is {datatype}, which cannot hold this request's value."
            ) from error
        message.inputs.add(name=name, datatype=datatype, shape=self._batch_shape + shape)
        message.raw_input_contents.append(raw)


def _packed(values: Sequence[Any], datatype: str) -> bytes:
    if datatype == "BYTES":
        return b"".join(
            struct.pack("<I", len(data)) + data for data in (v.encode() for v in values)
        )
    return struct.pack(f"<{len(values)}{FORMATS[datatype]}", *values)


def read_output(response: Any, name: str, datatype: str) -> "memoryview[Any] | None":
    """An INT32 or FP32 output's values, flat and not copied; `None` if the response lacks it."""
    if (raw := _raw_output(response, name, (datatype,))) is None:
        return None
    if len(raw) % 4:
        raise MalformedResponse(f"{name} has partial values")
    return memoryview(raw).cast("i") if datatype == "INT32" else memoryview(raw).cast("f")


def read_text(response: Any, name: str) -> bytes | None:
    """An output's first string."""
    raw = _raw_output(response, name, ("BYTES",))
    return raw and raw[4 : 4 + int.from_bytes(raw[:4], "little")]


def read_count(response: Any, name: str) -> int | None:
    raw = _raw_output(response, name, ("INT32", "UINT32"))
    return max(int.from_bytes(raw[:4], "little", signed=True), 0) if raw else None


def _raw_output(response: Any, name: str, datatypes: tuple[str, ...]) -> bytes | None:
    outputs = response.outputs
    for position in range(len(outputs)):  # Protobuf's containers are slow to iterate over.
        output = outputs[position]
        if output.name == name:
            if output.datatype not in datatypes:
                raise MalformedResponse(f"{name} is {output.datatype}, not {datatypes[0]}")
            try:
                raw: bytes = response.raw_output_contents[position]
            except IndexError:
                raise MalformedResponse(f"{name} has no values") from None
            return raw
    return None
