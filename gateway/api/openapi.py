"""The OpenAPI description of routes that read their own bodies and write their own replies."""

from typing import Any

from pydantic import TypeAdapter

from gateway.api.errors import KINDS, Error


def request_body(schema: dict[str, Any], example: dict[str, Any]) -> dict[str, Any]:
    content = {"application/json": {"schema": schema, "example": example}}
    return {"requestBody": {"required": True, "content": content}}


def errors(*codes: str) -> dict[int | str, dict[str, Any]]:
    """The replies for these error codes; for all of them, if none is named."""
    by_status: dict[int, list[str]] = {}
    for code in codes or KINDS:
        by_status.setdefault(KINDS[code].status, []).append(code)
    return {
        status: {"model": Error, "description": ", ".join(c)} for status, c in by_status.items()
    }


def event_stream(event: Any) -> dict[str, Any]:
    """The content of a streamed reply, where each event's data is an `event`."""
    return {"text/event-stream": {"schema": _inlined(TypeAdapter(event).json_schema())}}


def _inlined(schema: Any, definitions: dict[str, Any] | None = None) -> Any:
    """A schema's own `$defs` cannot be reached once it is part of a larger document."""
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    definitions = definitions or schema.get("$defs", {})
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "$defs"}
