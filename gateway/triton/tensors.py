"""Building inference requests whose tensors match a model's Triton config."""

import math
import struct
from array import array
from collections.abc import Iterable, Sequence
from copy import copy
from io import BytesIO
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import model_config_pb2, service_pb2

from gateway.errors import InvalidRequest
from gateway.triton.engine_build import EngineBuild

FORMATS = {
    "BOOL": "?",
    "INT32": "i",
    "UINT32": "I",
    "INT64": "q",
    "UINT64": "Q",
    "FP16": "e",
    "FP32": "f",
}
NUMPY_TYPES: dict[str, Any] = FORMATS | {"BF16": ml_dtypes.bfloat16}
RAW_INPUT_TAG = b"\x3a"  # What starts an entry of `raw_input_contents` in protobuf's wire format.


class SerializedRequest(NamedTuple):
    """A request that is already in the wire format, and can be sent in place of its message."""

    id: str
    data: bytes

    def SerializeToString(self) -> bytes:
        return self.data


class Signature:
    """A Triton model's declared inputs and outputs. Triton refuses any tensor that differs."""

    def __init__(
        self, config: Any, engine_config: Any = None, build: EngineBuild | None = None
    ) -> None:
        self.model: str = config.name
        self.platform: str = config.platform
        # For an ensemble or BLS model, the token-id engine model that it wraps.
        self.engine = Signature(engine_config) if engine_config else None
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.inputs = {tensor.name: _datatype(tensor) for tensor in config.input}
        self.outputs = {tensor.name: _datatype(tensor) for tensor in config.output}
        self.parameters = {key: value.string_value for key, value in config.parameters.items()}
        # Triton reports neither the KV block size nor the vocabulary size, so they come from a
        # config parameter or the engine's config.json.
        self.build = build or EngineBuild()
        self.tokens_per_block = self._stated("tokens_per_block") or self.build.tokens_per_block
        self.vocab_size = self._stated("vocab_size") or self.build.vocab_size
        self._batch_shape = [1] if config.max_batch_size else []

    def first_declared(self, *names: str) -> str:
        """This model's name for an input that has been renamed between releases."""
        return next((name for name in names if name in self.inputs), names[0])

    def declared(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The entries of `inputs` that the Triton model declares as input tensors."""
        return {name: value for name, value in inputs.items() if name in self.inputs}

    def is_set(self, parameter: str) -> bool:
        """Whether a parameter of the model's config is set to true."""
        return self.parameters.get(parameter, "").lower() in ("true", "yes", "1", "t")

    def request(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Any:
        """Build a gRPC request from scalars, lists, matrices and arrays. A None is left out."""
        message = service_pb2.ModelInferRequest(model_name=self.model)
        message.parameters["triton_enable_empty_final_response"].bool_param = True
        for name, value in inputs.items():
            if value is not None:
                self.add_input(message, name, value)
        for name in outputs:
            if name not in self.outputs:
                raise _lacks(f"output {name}")
            message.outputs.add(name=name)
        return message

    def add_input(self, message: Any, name: str, value: Any) -> None:
        if name not in self.inputs:
            raise _lacks(f"input {name}")
        datatype = self.inputs[name]
        try:
            shape, raw = _shape_and_bytes(value, datatype)
        except (AttributeError, KeyError, OverflowError, struct.error) as error:
            raise InvalidRequest(
                f"The model's input {name} is {datatype}, which cannot hold this request's value."
            ) from error
        message.inputs.add(name=name, datatype=datatype, shape=self._batch_shape + shape)
        message.raw_input_contents.append(raw)

    def with_large_input(
        self, message: Any, name: str, shape: Sequence[int], rows: Iterable[NDArray[Any]]
    ) -> SerializedRequest:
        """A request with one more tensor, written row by row. protobuf would make three copies."""
        message, datatype, data = copy(message), self.inputs[name], BytesIO()
        message.inputs.add(name=name, datatype=datatype, shape=[*self._batch_shape, *shape])
        size = math.prod(shape) * np.dtype(NUMPY_TYPES[datatype]).itemsize
        data.write(message.SerializeToString() + RAW_INPUT_TAG + _varint(size))
        for row in rows:
            data.write(row.tobytes())
        return SerializedRequest(message.id, data.getvalue())

    def _stated(self, parameter: str) -> int | None:
        text = self.parameters.get(parameter, "")
        return int(text) if text.isdecimal() else None


def is_filled_in(parameter: str) -> bool:
    """Whether a config parameter has a value. NVIDIA's templates leave `${name}` for none."""
    return bool(parameter) and not parameter.startswith("${")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _lacks(tensor: str) -> InvalidRequest:
    return InvalidRequest(f"This request needs the {tensor}, which the Triton model lacks.")


def _datatype(tensor: Any) -> str:
    """A tensor's data type as requests spell it, which differs from the config's spelling."""
    in_config: str = model_config_pb2.DataType.Name(tensor.data_type)
    return in_config.removeprefix("TYPE_").replace("STRING", "BYTES")


def _shape_and_bytes(value: Any, datatype: str) -> tuple[list[int], bytes]:
    if isinstance(value, np.ndarray):
        return list(value.shape), value.astype(NUMPY_TYPES[datatype], copy=False).tobytes()
    values = value if isinstance(value, list | tuple | array) else [value]
    if isinstance(values[0], list):
        flat = [number for row in values for number in row]
        return [len(values), len(values[0])], packed(flat, datatype)
    return [len(values)], packed(values, datatype)


def packed(values: Sequence[Any], datatype: str) -> bytes:
    if datatype == "BYTES":
        return b"".join(
            struct.pack("<I", len(data)) + data for data in (v.encode() for v in values)
        )
    if isinstance(values, array) and values.typecode == FORMATS[datatype]:
        return values.tobytes()
    return struct.pack(f"<{len(values)}{FORMATS[datatype]}", *values)
