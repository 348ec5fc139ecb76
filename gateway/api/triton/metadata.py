"""A model's metadata and config, in the JSON form that Triton's own HTTP port gives them."""

from typing import Any

from google.protobuf.json_format import MessageToDict

from gateway.errors import UnknownModel
from gateway.model.model import Model

# The lists of 64-bit integers in a model's config. Protobuf's JSON has them as strings, and
# Triton's HTTP API as numbers.
INTEGER_LISTS = {"dims", "shape"}
# The parts of a Triton model's config that are hidden from callers, because they can hold paths on
# Triton's machine or the names of its other models.
PRIVATE = {
    "cc_model_filenames",
    "default_model_filename",
    "ensemble_scheduling",
    "model_operations",
    "model_repository_agents",
    "model_warmup",
}


async def model_metadata(model: Model, name: str) -> dict[str, Any]:
    return _as_json(await model.fleet.ready_replica().metadata(), name)


def model_config(model: Model, name: str) -> dict[str, Any]:
    config = _as_json(model.fleet.ready_replica().config, name)
    return {key: value for key, value in config.items() if key not in PRIVATE} | {"parameters": {}}


async def check_is_newest(model: Model, version: str) -> None:
    """Refuse a request for any version of a model but the newest, which is the one that answers."""
    newest = max((await model.fleet.ready_replica().metadata()).versions, key=int)
    if version != newest:
        raise UnknownModel(f"Only version {newest} of this model is served. Leave the version out.")


def _as_json(message: Any, name: str) -> dict[str, Any]:
    fields = MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    return {**_with_integers(fields), "name": name}


def _with_integers(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _with_integers(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [int(item) if key in INTEGER_LISTS else _with_integers(item) for item in value]
    return value
