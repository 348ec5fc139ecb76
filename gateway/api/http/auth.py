"""Authentication by API key, sent as a Bearer token."""

import hashlib
import hmac
from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends, params
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import SecretStr

from gateway.errors import Unauthorized

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def key_check(keys: Sequence[SecretStr]) -> list[params.Depends]:
    """The FastAPI dependencies that check a request's key. Empty if no key is configured."""
    # Compare fixed-length digests, so that timing reveals neither a key nor its length.
    digests = [hashlib.sha256(key.get_secret_value().encode()).digest() for key in keys]

    async def check(given: Credentials) -> None:
        digest = hashlib.sha256(given.credentials.encode("latin-1") if given else b"").digest()
        if not sum(hmac.compare_digest(digest, known) for known in digests):
            raise Unauthorized("Send one of this gateway's API keys, as Authorization: Bearer KEY.")

    return [Depends(check)] if keys else []
