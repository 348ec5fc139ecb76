"""Authentication by API key, sent as a Bearer token or in `x-api-key`."""

import hashlib
import hmac
from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends, params
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from pydantic import SecretStr

from gateway.errors import Unauthorized

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
HeaderKey = Annotated[str | None, Depends(APIKeyHeader(name="x-api-key", auto_error=False))]


def key_check(keys: Sequence[SecretStr]) -> list[params.Depends]:
    """The FastAPI dependencies that check a request's key. Empty if no key is configured."""
    # Compare fixed-length digests, so that timing reveals neither a key nor its length.
    digests = [hashlib.sha256(key.get_secret_value().encode()).digest() for key in keys]

    def is_known(key: str | None) -> bool:
        digest = hashlib.sha256((key or "").encode("latin-1")).digest()
        return bool(sum(hmac.compare_digest(digest, known) for known in digests))

    async def check(bearer: Credentials, header_key: HeaderKey) -> None:
        if not (is_known(bearer.credentials if bearer else None) or is_known(header_key)):
            raise Unauthorized(
                "Send one of this gateway's API keys, as Authorization: Bearer KEY or as "
                "x-api-key: KEY."
            )

    return [Depends(check)] if keys else []
