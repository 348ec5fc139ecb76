"""The router class that every API uses, which knows that API's error envelope."""

from itertools import chain
from typing import Any

from fastapi import APIRouter
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.types import Scope

from gateway.api.common import openapi
from gateway.api.common.auth import KeyedRoute
from gateway.api.common.errors import DEFAULT_ENVELOPE, ERROR_KINDS, ErrorEnvelope


class Router(APIRouter):
    """A group of routes that share an error envelope and an authentication rule.

    `claimed_paths` are path prefixes where a request for an unknown route gets this envelope too,
    so that the API's own SDK can show the message of the 404.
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

    def generating_route(
        self, params: type[BaseModel], example: dict[str, Any], reply: Any, event: Any
    ) -> dict[str, Any]:
        """The route options that document a generating route's body, reply, events and errors."""
        return {
            "response_model": reply,
            "responses": {200: {"content": openapi.event_stream(event)}, **self.error_responses()},
            "openapi_extra": openapi.request_body(params.model_json_schema(), example),
        }

    def counting_route(
        self, params: type[BaseModel], example: dict[str, Any], reply: Any
    ) -> dict[str, Any]:
        """The route options that document a route which only counts a body's tokens."""
        return {
            "response_model": reply,
            "responses": self.error_responses("invalid_request", "too_large", "unknown_model"),
            "openapi_extra": openapi.request_body(params.model_json_schema(), example),
        }


def envelope_for(scope: Scope) -> ErrorEnvelope:
    """The error envelope of the router that a request matched, or that claims its path."""
    routers: list[Router] = scope["app"].state.routers
    matched = (r for r in routers if any(route is scope.get("route") for route in r.routes))
    claiming = (r for r in routers if scope["path"].startswith(r.claimed_paths))
    return next((router.envelope for router in chain(matched, claiming)), DEFAULT_ENVELOPE)
