"""OpenAPI helpers for routes that FastAPI cannot describe, because they parse their own bodies."""

from typing import Any

from pydantic import TypeAdapter


def request_body(schema: dict[str, Any], example: dict[str, Any]) -> dict[str, Any]:
    """The `openapi_extra` that documents a route's JSON body."""
    content = {"application/json": {"schema": inlined(schema), "example": example}}
    return {"requestBody": {"required": True, "content": content}}


def event_stream(event: Any) -> dict[str, Any]:
    """The OpenAPI content of a server-sent event stream whose events have this type."""
    return {"text/event-stream": {"schema": inlined(TypeAdapter(event).json_schema())}}


def inlined(schema: Any, definitions: dict[str, Any] | None = None) -> Any:
    """A schema with its `$ref`s expanded, since they would not resolve in the OpenAPI document."""
    if isinstance(schema, list):
        return [inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    definitions = definitions or schema.get("$defs", {})
    if "$ref" in schema:
        return inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: inlined(value, definitions) for key, value in schema.items() if key != "$defs"}
