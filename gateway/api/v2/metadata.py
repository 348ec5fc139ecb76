"""A model's metadata and config, in the JSON form that Triton's own HTTP port gives them."""

from typing import Any

from google.protobuf.json_format import MessageToDict

from gateway.model.model import Model

# Protobuf's JSON has 64-bit integers as strings, and Triton's has these as numbers.
INTEGER_LISTS = {"dims", "shape"}


async def model_metadata(model: Model, name: str) -> dict[str, Any]:
    return _as_json(await model.fleet.ready_replica().metadata()) | {"name": name}


def model_config(model: Model, name: str) -> dict[str, Any]:
    config = _as_json(model.fleet.ready_replica().config) | {"name": name}
    return config | {"parameters": {}}  # They hold paths on Triton's machine.


def _as_json(message: Any) -> dict[str, Any]:
    fields = MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    converted: dict[str, Any] = _with_integers(fields)
    return converted


def _with_integers(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _with_integers(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [int(item) if key in INTEGER_LISTS else _with_integers(item) for item in value]
    return value
