"""Triton's responses, from their bytes."""

from collections.abc import Sequence
from struct import Struct
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2


class MalformedResponse(Exception):
    """The backend sent something that its dialect never does."""


class Response:
    """Protobuf is slow to read from Python, so a stream `refill`s its last one when it can."""

    def __init__(self, data: bytes) -> None:
        try:
            message = service_pb2.ModelStreamInferResponse.FromString(data)
        except DecodeError as error:
            raise MalformedResponse("it is no message of Triton's") from error
        body = message.infer_response
        self.error: str = message.error_message
        self.final: bool = body.parameters["triton_final_response"].bool_param
        # Protobuf's containers are far quicker to slice than to iterate over.
        self.outputs = {o.name: (n, o.datatype) for n, o in enumerate(body.outputs[:])}
        self._values: Sequence[bytes] = body.raw_output_contents[:]
        self._data, self._size = data, len(data)
        self._layout: Struct | None = None
        self._around_values: tuple[bytes, ...] = ()

    def refill(self, data: bytes) -> bool:
        """Becomes the response in `data`, if that differs only in its outputs' values."""
        if len(data) != self._size:
            return False
        if self._layout is None:  # Not before, since some streams' responses all differ in size.
            self._layout = _layout(self._data, self._values)
            self._around_values = self._layout.unpack(self._data)[::2]
        parts = self._layout.unpack(data)
        if parts[::2] != self._around_values:
            return False
        self._values = parts[1::2] or self._values
        return True

    def numbers(self, name: str, datatype: str) -> "memoryview[Any] | None":
        """An INT32 or FP32 output's values, flat and not copied; `None` if there is none."""
        if (raw := self._raw(name, (datatype,))) is None:
            return None
        if len(raw) % 4:
            raise MalformedResponse(f"{name} has partial values")
        return memoryview(raw).cast("i") if datatype == "INT32" else memoryview(raw).cast("f")

    def text(self, name: str) -> bytes | None:
        """An output's first string."""
        raw = self._raw(name, ("BYTES",))
        return raw and raw[4 : 4 + int.from_bytes(raw[:4], "little")]

    def count(self, name: str) -> int | None:
        raw = self._raw(name, ("INT32", "UINT32"))
        return max(int.from_bytes(raw[:4], "little", signed=True), 0) if raw else None

    def _raw(self, name: str, datatypes: tuple[str, ...]) -> bytes | None:
        if name not in self.outputs:
            return None
        position, datatype = self.outputs[name]
        if datatype not in datatypes:
            raise MalformedResponse(f"{name} is {datatype}, not {datatypes[0]}")
        try:
            return self._values[position]
        except IndexError:
            raise MalformedResponse(f"{name} has no values") from None


def _layout(data: bytes, values: Sequence[bytes]) -> Struct:
    """Cuts a message into what comes before each value, the value, and an empty end.

    Protobuf writes them last, each after a tag of one byte and a length of seven bits to the byte.
    A message that ends in anything else stays in one piece, so only its copy can refill it.
    """
    sizes = []
    if data.endswith(
        service_pb2.ModelInferResponse(raw_output_contents=values).SerializeToString()
    ):
        for value in values:
            sizes += [1 + ((len(value) or 1).bit_length() + 6) // 7, len(value)]
    sizes.append(0)
    sizes[0] += len(data) - sum(sizes)
    return Struct("%ds" * len(sizes) % tuple(sizes))
