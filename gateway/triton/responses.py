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
        message.DiscardUnknownFields()
        body, data = message.infer_response, message.SerializeToString()
        self.error: str = message.error_message
        self.final: bool = body.parameters["triton_final_response"].bool_param
        # Protobuf's containers are far quicker to slice than to iterate over.
        self.outputs = {o.name: (n, o.datatype) for n, o in enumerate(body.outputs[:])}
        self._values: Sequence[bytes] = tuple(body.raw_output_contents[:])
        self._layout = _layout(len(data), self._values)
        parts = self._layout.unpack(data)
        # A later Triton could have a field after the values, and then nothing is refilled.
        self._around_values = parts[::2] if parts[1::2] == self._values else None

    def refill(self, data: bytes) -> bool:
        """Becomes the response in `data`, if that differs only in its outputs' values."""
        if len(data) != self._layout.size:
            return False
        parts = self._layout.unpack(data)
        if parts[::2] != self._around_values:
            return False
        self._values = parts[1::2]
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


def _layout(size: int, values: Sequence[bytes]) -> Struct:
    """Cuts a message into what comes before each value, the value, and an empty end.

    Protobuf writes them last, each after a tag of one byte and a length of seven bits to the byte.
    """
    sizes = []
    for value in values:
        sizes += [1 + ((len(value) or 1).bit_length() + 6) // 7, len(value)]
    sizes.append(0)
    sizes[0] += size - sum(sizes)
    return Struct("%ds" * len(sizes) % tuple(sizes))
