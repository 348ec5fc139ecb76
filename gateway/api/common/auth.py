"""Authentication by API key, sent as a Bearer token or in `x-api-key`."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi.routing import APIRoute
from fastapi.security.utils import get_authorization_scheme_param
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from gateway import request_context
from gateway.errors import Unauthorized
from gateway.keys.keyring import Key, Keyring

SECURITY_SCHEMES = {
    "HTTPBearer": {"type": "http", "scheme": "bearer"},
    "APIKeyHeader": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class KeyedRoute(APIRoute):
    """A route that requires an API key whenever the gateway has keys, which a reload can change.

    A FastAPI dependency could do the same, but would cost CPU even on a gateway with no keys.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        # An endpoint that takes only the request, and returns its own response, is called directly.
        # FastAPI's handler would spend time to find that it has nothing to resolve or serialize.
        needs_nothing = self.endpoint.__annotations__ == {"request": Request, "return": Response}
        is_direct = needs_nothing and not self.dependencies
        handle = self.endpoint if is_direct else super().get_route_handler()

        async def check_key_and_handle(request: Request) -> Response:
            authenticate(request)
            return await handle(request)

        return check_key_and_handle


def authenticate(request: Request) -> None:
    """Check a request's API key and put it in `request.auth`, which is None if no keys are set."""
    keyring, context = request.app.state.context.keyring, request_context.current()
    key = request.scope["auth"] = _key_in(request.headers, keyring) if keyring else None
    if key:
        context.key_name, context.key_priority = key.name, key.settings.priority
    context.is_operator = key is None or key.is_operator


def with_security(document: dict[str, Any]) -> dict[str, Any]:
    """Add to an OpenAPI document that an API key is required, unless a route says otherwise."""
    return document | {
        "components": document["components"] | {"securitySchemes": SECURITY_SCHEMES},
        "security": [{name: []} for name in SECURITY_SCHEMES],
    }


def _key_in(headers: Headers, keyring: Keyring) -> Key:
    scheme, token = get_authorization_scheme_param(headers.get("authorization"))
    for secret in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
        if key := keyring.find(secret.encode("latin-1")):
            return key
    raise Unauthorized(
        "Send one of this gateway's API keys, as Authorization: Bearer KEY or as x-api-key: KEY."
    )
