"""The OpenAPI description of routes that read their own bodies and write their own replies."""

from typing import Any

from pydantic import TypeAdapter

from gateway.api.http.errors import KINDS, Error, OpenAiError


def request_body(schema: dict[str, Any], example: dict[str, Any]) -> dict[str, Any]:
    content = {"application/json": {"schema": inlined(schema), "example": example}}
    return {"requestBody": {"required": True, "content": content}}


def errors(*codes: str, openai: bool = False) -> dict[int | str, dict[str, Any]]:
    """The replies for these error codes; for all of them, if none is named."""
    by_status: dict[int, list[str]] = {}
    for code in codes or KINDS:
        kind = KINDS[code]
        by_status.setdefault(kind.openai_status if openai else kind.status, []).append(code)
    model = OpenAiError if openai else Error
    return {
        status: {"model": model, "description": ", ".join(c)} for status, c in by_status.items()
    }


def event_stream(event: Any) -> dict[str, Any]:
    """The content of a streamed reply, where each event's data is an `event`."""
    return {"text/event-stream": {"schema": inlined(TypeAdapter(event).json_schema())}}


def inlined(schema: Any, definitions: dict[str, Any] | None = None) -> Any:
    """A schema's own `$defs` cannot be reached once it is part of a larger document."""
    if isinstance(schema, list):
        return [inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    definitions = definitions or schema.get("$defs", {})
    if "$ref" in schema:
        return inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: inlined(value, definitions) for key, value in schema.items() if key != "$defs"}
