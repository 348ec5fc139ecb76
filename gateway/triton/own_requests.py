"""Generations that the gateway runs for its own purposes, to learn about a replica."""

import asyncio
import secrets
from array import array
from collections.abc import Callable
from dataclasses import replace

from gateway.errors import BackendTimeout, GatewayError, InvalidRequest, Overloaded, PromptTooLong
from gateway.request import Adapter, Ids, Pooling, Request, Rules
from gateway.tokenizer.model_config import context_size
from gateway.triton.dialects.base import BackendRequest, Chunk, Dialect, EncodedRequest
from gateway.triton.facts import Facts
from gateway.triton.rpc import Listener, Metadata, Rpc

Start = Callable[[EncodedRequest, Listener, Metadata], Rpc]
# The least length of the prompt whose refusal tells the context size. It is above most contexts,
# also those that were extended, so that the backend seldom has to compute it.
LONG_PROMPT_TOKENS = 2**18
RETRY_AFTER_S = (1, 10, 60)


class _Outcome:
    """Listens to an RPC, and keeps only its error and the backend's count of the prompt."""

    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self.error: GatewayError | None = None
        self.prompt_tokens: int | None = None

    def on_chunk(self, chunk: Chunk) -> None:
        self.prompt_tokens = chunk.prompt_tokens or self.prompt_tokens
        if chunk.final:
            self.ended.set()

    def on_failure(self, error: GatewayError) -> None:
        self.error = error
        self.ended.set()

    def on_replica_frozen(self) -> None:
        self.on_failure(BackendTimeout("Triton has stopped answering."))


async def error_from_prompt(
    start: Start, dialect: Dialect, prompt: str, seconds: float, adapter: Adapter | None = None
) -> GatewayError | None:
    """Generate two tokens from a prompt, and return the backend's error if there is one.

    If an adapter is given, the request carries its weights.
    """
    request = replace(_request_for(dialect, prompt), adapter=adapter)
    return (await _run(start, dialect, request, seconds)).error


async def learn_facts(start: Start, dialect: Dialect, seconds: float) -> Facts:
    """Ask a backend what it can tell. A request that fails leaves its fact unknown."""
    facts = Facts()
    if dialect.reports_prompt_tokens:
        facts = facts._replace(prefix=await _learn_prefix(start, dialect, seconds))
    if dialect.reports_context_size:
        size = max(context_size(dialect.tokenizer.folder) or 0, LONG_PROMPT_TOKENS) + 1
        error = await _error_from_long_prompt(start, dialect, size, seconds)
        if isinstance(error, PromptTooLong) and error.limit:
            return facts._replace(context_size=error.limit, room=error.limit)
        if error is None:
            return facts._replace(room=size)
    return facts


async def _learn_prefix(start: Start, dialect: Dialect, seconds: float) -> Ids | None:
    """The tokens that the backend puts before a text, by how many more it counts than we do.

    Versions of transformers disagree on whether tokenizer_config.json can ask for a BOS.
    """
    tokenizer, prompt = dialect.tokenizer, "Hello"
    outcome = await _ask(start, dialect, _request_for(dialect, prompt), seconds)
    own_count = len(tokenizer.encode_prompt(prompt, add_special_tokens=False))
    adds_nothing = not (tokenizer.prefix or tokenizer.suffix)
    if outcome.prompt_tokens == own_count + 1 and adds_nothing and tokenizer.bos_id is not None:
        return (tokenizer.bos_id,)
    return () if outcome.prompt_tokens == own_count else None


async def _error_from_long_prompt(
    start: Start, dialect: Dialect, size: int, seconds: float
) -> GatewayError | None:
    word = _request_for(dialect, " a")
    request = replace(word, prompt_text=" a" * size)
    error = (await _ask(start, dialect, request, seconds)).error
    if type(error) is InvalidRequest and "embeddings" in dialect.abilities:  # It may only embed.
        ids = array("i", word.prompt_ids[-1:]) * size
        request = replace(word, prompt_ids=ids, pooling=Pooling(None))
        error = (await _ask(start, dialect, request, seconds)).error
    return error


def _request_for(dialect: Dialect, prompt: str) -> Request:
    ids = dialect.tokenizer.encode_prompt(prompt)
    return Request(prompt_ids=ids, prompt_text=prompt, rules=Rules(max_new_tokens=2))


async def _ask(start: Start, dialect: Dialect, request: Request, seconds: float) -> _Outcome:
    """Run a request, and try again a few times if the backend is only too busy to answer it."""
    for wait_s in RETRY_AFTER_S:
        outcome = await _run(start, dialect, request, seconds)
        if not isinstance(outcome.error, Overloaded | BackendTimeout):
            return outcome
        await asyncio.sleep(wait_s)
    return await _run(start, dialect, request, seconds)


async def _run(start: Start, dialect: Dialect, request: Request, seconds: float) -> _Outcome:
    def encode() -> EncodedRequest:
        request_id = f"g{secrets.token_hex(8)}-gateway-probe"
        encoded = dialect.encode(BackendRequest(request_id, request, None, (), ()))
        if request.adapter:
            dialect.add_weights(encoded, request.adapter)
        return encoded

    outcome = _Outcome()
    rpc = start(await asyncio.to_thread(encode), outcome, ())
    try:
        await asyncio.wait_for(outcome.ended.wait(), seconds)
    except TimeoutError:
        late = f"Triton did not finish a test generation in {seconds:g} seconds."
        outcome.error = BackendTimeout(late)
    finally:
        rpc.stop()
    return outcome
