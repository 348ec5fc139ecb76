"""Generations that the gateway runs for its own purposes, to learn about a replica."""

import asyncio
import secrets
from collections.abc import Callable

from gateway.errors import BackendTimeout, GatewayError
from gateway.request import Adapter, Request, Rules
from gateway.triton.dialects.base import BackendRequest, Chunk, Dialect, EncodedRequest
from gateway.triton.rpc import Listener, Metadata, Rpc


class _Outcome:
    """Listens to an RPC, and keeps only whether it ended with an error."""

    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self.error: GatewayError | None = None

    def on_chunk(self, chunk: Chunk) -> None:
        if chunk.final:
            self.ended.set()

    def on_failure(self, error: GatewayError) -> None:
        self.error = error
        self.ended.set()

    def on_replica_frozen(self) -> None:
        self.on_failure(BackendTimeout("Triton has stopped answering."))


async def error_from_prompt(
    start: Callable[[EncodedRequest, Listener, Metadata], Rpc],
    dialect: Dialect,
    prompt: str,
    seconds: float,
    adapter: Adapter | None = None,
) -> GatewayError | None:
    """Generate two tokens from a prompt, and return the backend's error if there is one.

    If an adapter is given, the request carries its weights.
    """

    def encode() -> EncodedRequest:
        ids, rules = tuple(dialect.tokenizer.encode_prompt(prompt)), Rules(max_new_tokens=2)
        request = Request(prompt_ids=ids, prompt_text=prompt, rules=rules, adapter=adapter)
        request_id = f"g{secrets.token_hex(8)}-gateway-probe"
        encoded = dialect.encode(BackendRequest(request_id, request, None, (), ()))
        if adapter:
            dialect.add_weights(encoded, adapter)
        return encoded

    outcome = _Outcome()
    rpc = start(await asyncio.to_thread(encode), outcome, ())
    try:
        await asyncio.wait_for(outcome.ended.wait(), seconds)
    except TimeoutError:
        return BackendTimeout(f"Triton did not finish a test generation in {seconds:g} seconds.")
    finally:
        rpc.stop()
    return outcome.error
