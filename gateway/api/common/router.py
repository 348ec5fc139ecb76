"""The FastAPI router that every API uses, which knows that API's error format."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from fastapi.types import DecoratedCallable
from pydantic import TypeAdapter
from starlette.types import Scope

from gateway.api.common.auth import KeyedRoute
from gateway.api.common.errors import DEFAULT_ENVELOPE, ERROR_KINDS, ErrorEnvelope

# The error codes of a route that reads a body and generates nothing, such as a token count.
BODY_ERRORS = ("invalid_request", "too_large", "unknown_model", "overloaded", "rate_limited")


class Router(APIRouter):
    """A group of routes with one error format (`envelope`), which all need an API key or none do.

    `claimed_paths` are path prefixes where a request for an unknown route gets this format too, so
    that the API's own SDK can show the message of the 404.
    """

    def __init__(
        self,
        *,
        envelope: ErrorEnvelope = DEFAULT_ENVELOPE,
        needs_key: bool = True,
        claimed_paths: tuple[str, ...] = (),
        **options: Any,
    ) -> None:
        super().__init__(route_class=KeyedRoute if needs_key else APIRoute, **options)
        self.envelope, self.needs_key, self.claimed_paths = envelope, needs_key, claimed_paths

    def error_responses(self, *codes: str) -> dict[int | str, dict[str, Any]]:
        """The OpenAPI `responses` for these error codes, or for every code if none is given."""
        by_status: dict[int, list[str]] = {}
        for code in codes or ERROR_KINDS:
            by_status.setdefault(self.envelope.status(code), []).append(code)
        return {
            status: {"model": self.envelope.body_type, "description": ", ".join(its_codes)}
            for status, its_codes in by_status.items()
        }

    def post_json(
        self,
        path: str,
        body: Any,
        example: dict[str, Any],
        reply: Any = None,
        event: Any = None,
        errors: Sequence[str] = (),
    ) -> Callable[[DecoratedCallable], DecoratedCallable]:
        """Like `post`, for a route that parses its own JSON body, which FastAPI cannot document.

        `body` is the body's type or JSON schema. `reply` is the type of an unstreamed reply, and
        `event` that of a server-sent event. `errors` has the route's error codes, by default all.
        """
        content = {"application/json": {"schema": _schema(body), "example": example}}
        responses = self.error_responses(*errors)
        if event:
            responses[200] = {"content": {"text/event-stream": {"schema": _schema(event)}}}
        return self.post(
            path,
            response_model=reply,
            response_class=JSONResponse if reply else Response,
            responses=responses,
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )


def envelope_for(scope: Scope) -> ErrorEnvelope:
    """The error format for a request: that of its route's router, or else by its path's prefix."""
    routers: list[Router] = scope["app"].state.routers
    matched = (r for r in routers if any(route is scope.get("route") for route in r.routes))
    claiming = (r for r in routers if scope["path"].startswith(r.claimed_paths))
    return next((router.envelope for router in chain(matched, claiming)), DEFAULT_ENVELOPE)


def _schema(described: Any) -> Any:
    is_schema = isinstance(described, dict)
    return _inlined(described if is_schema else TypeAdapter(described).json_schema())


def _inlined(schema: Any, definitions: dict[str, Any] | None = None) -> Any:
    """A JSON schema with its `$ref`s expanded, as they would not resolve in an OpenAPI document."""
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    definitions = definitions or schema.get("$defs", {})
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "$defs"}
