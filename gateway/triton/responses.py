"""Reading Triton's gRPC responses from their serialized bytes."""

from collections.abc import Sequence
from struct import Struct
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2

from gateway.triton.tensors import NUMPY_TYPES


class MalformedResponse(Exception):
    """A response that does not have the form that its dialect expects."""


class Response:
    """The output tensors, final flag and error of one response.

    Reading protobuf from Python is slow, and a stream's responses mostly differ only in their
    tensor values. `refill` therefore reuses the last parse where it can. benchmarks/README.md gives
    the saving.
    """

    def __init__(self, data: bytes) -> None:
        try:
            message = service_pb2.ModelStreamInferResponse.FromString(data)
        except DecodeError as error:
            raise MalformedResponse("the response is not a Triton protobuf message") from error
        body = message.infer_response
        self.error: str = message.error_message
        self.final: bool = body.parameters["triton_final_response"].bool_param
        # Protobuf's containers are far quicker to slice than to iterate over.
        self._tensors = body.outputs[:]
        self.outputs = {o.name: (n, o.datatype) for n, o in enumerate(self._tensors)}
        self._values: Sequence[bytes] = body.raw_output_contents[:]
        self._data = data
        self._layout: Struct | None = None
        self._around_values: tuple[bytes, ...] = ()

    def refill(self, data: bytes) -> bool:
        """Load the next response without parsing, if only tensor values differ. True on success."""
        if len(data) != len(self._data):
            return False
        # The response's byte layout is worked out on first use, since a stream whose responses all
        # differ in size never needs it.
        if self._layout is None:
            self._layout = _layout(self._data, self._values)
            self._around_values = self._layout.unpack(self._data)[::2]
        parts = self._layout.unpack(data)
        if parts[::2] != self._around_values:
            return False
        self._values = parts[1::2] or self._values
        return True

    def numbers(self, name: str, datatype: str) -> "memoryview[Any] | None":
        """An INT32 or FP32 output as a flat view of its values, or None if it is absent."""
        if (raw := self._raw(name, (datatype,))) is None:
            return None
        if len(raw) % 4:
            raise MalformedResponse(
                f"the size of the output tensor {name} is not a multiple of 4 bytes"
            )
        return memoryview(raw).cast("i") if datatype == "INT32" else memoryview(raw).cast("f")

    def rows(self, name: str) -> NDArray[Any]:
        """A floating-point output as a matrix, with a row for each vector of its last dimension."""
        if not (raw := self._raw(name, ("FP32", "FP16", "BF16"))):
            raise MalformedResponse(f"{name} is missing")
        tensor = self._tensors[self.outputs[name][0]]
        try:
            return np.frombuffer(raw, NUMPY_TYPES[tensor.datatype]).reshape(-1, tensor.shape[-1])
        except (IndexError, ValueError) as error:
            raise MalformedResponse(f"the output tensor {name} does not fit its shape") from error

    def text(self, name: str) -> bytes | None:
        """The first string of a BYTES output, or None if it is absent."""
        raw = self._raw(name, ("BYTES",))
        return raw and raw[4 : 4 + int.from_bytes(raw[:4], "little")]

    def count(self, name: str) -> int | None:
        """The first value of an integer output, or None if it is absent."""
        raw = self._raw(name, ("INT32", "UINT32"))
        return max(int.from_bytes(raw[:4], "little", signed=True), 0) if raw else None

    def _raw(self, name: str, datatypes: tuple[str, ...]) -> bytes | None:
        if name not in self.outputs:
            return None
        position, datatype = self.outputs[name]
        if datatype not in datatypes:
            raise MalformedResponse(f"the output tensor {name} is {datatype}, not {datatypes[0]}")
        try:
            return self._values[position]
        except IndexError:
            raise MalformedResponse(f"the output tensor {name} has no data") from None


def _layout(data: bytes, values: Sequence[bytes]) -> Struct:
    """A `Struct` that cuts a serialized response into its tensors' values and the bytes between.

    Protobuf writes the tensors' values last, each after a one-byte tag and a varint length. A
    message that ends in anything else is left in one part, so its parse is reused only for
    identical bytes.
    """
    sizes = []
    only_values = service_pb2.ModelInferResponse(raw_output_contents=values)
    if data.endswith(only_values.SerializeToString()):
        for value in values:
            sizes += [1 + ((len(value) or 1).bit_length() + 6) // 7, len(value)]
    sizes.append(0)
    sizes[0] += len(data) - sum(sizes)
    return Struct("%ds" * len(sizes) % tuple(sizes))
