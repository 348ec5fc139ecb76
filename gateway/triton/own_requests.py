"""Requests that the gateway sends for its own purposes: to test a replica, or learn about it."""

import asyncio
import math
from array import array
from collections.abc import Callable
from dataclasses import replace

from gateway.errors import BackendTimeout, GatewayError, InvalidRequest, Overloaded, PromptTooLong
from gateway.request import EmbedRequest, GenerateRequest, Ids, Request, Rules
from gateway.tokenizer.model_config import context_size
from gateway.triton.chunks import Chunk, PromptChunk
from gateway.triton.dialects.base import Dialect, EncodedRequest
from gateway.triton.facts import Facts
from gateway.triton.rpc import Listener, Rpc
from gateway.triton.shared_rpc import Member

Start = Callable[[EncodedRequest, Listener], Rpc | Member]
# The minimum length of the oversized prompt that is sent to learn the context size from the
# backend's refusal. It is above most contexts, even extended ones, so the backend seldom has to
# compute it.
LONG_PROMPT_TOKENS = 2**18
RETRY_AFTER_S = (1, 10, 60)


class Recording:
    """Runs one RPC without enforcing stops or token limits, and keeps its chunks and its error."""

    def __init__(self, start: Start, encoded: EncodedRequest, most_chunks: float) -> None:
        self.chunks: list[Chunk] = []
        self.error: GatewayError | None = None
        self._most_chunks, self._ended = most_chunks, asyncio.Event()
        self.rpc = start(encoded, self)

    @classmethod
    async def of(
        cls, start: Start, encoded: EncodedRequest, seconds: float, most_chunks: float = math.inf
    ) -> "Recording":
        """Record a request until it ends, has sent `most_chunks`, or has taken `seconds`."""
        recording = cls(start, encoded, most_chunks)
        try:
            async with asyncio.timeout(seconds):
                await recording._ended.wait()
        except TimeoutError:
            recording.error = BackendTimeout(f"A test generation took over {seconds:g} s.")
        finally:
            recording.rpc.stop()
        return recording

    def on_chunk(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        if chunk.final or len(self.chunks) >= self._most_chunks:
            self._ended.set()

    def on_failure(self, error: GatewayError) -> None:
        self.error = error
        self._ended.set()

    def on_replica_frozen(self) -> None:
        self.on_failure(BackendTimeout("Triton has stopped answering."))


def tiny_request(dialect: Dialect, prompt: str) -> GenerateRequest:
    """A minimal generation request, for two new tokens, with which to test a backend."""
    ids = dialect.tokenizer.encode_prompt(prompt)
    return GenerateRequest(prompt_ids=ids, prompt_text=prompt, rules=Rules(max_new_tokens=2))


async def learn_facts(start: Start, dialect: Dialect, seconds: float) -> Facts:
    """Learn a backend's prompt prefix and context size. A failed request leaves one unknown."""
    facts = Facts()
    if dialect.reports_prompt_tokens:
        facts = facts._replace(prefix=await _learn_prefix(start, dialect, seconds))
    if dialect.reports_context_size:
        size = max(context_size(dialect.tokenizer.folder) or 0, LONG_PROMPT_TOKENS) + 1
        word = tiny_request(dialect, " a")
        error = (await _ask(start, dialect, replace(word, prompt_text=" a" * size), seconds)).error
        # A model that refuses to generate may be an embedding model, so try an embedding too.
        if type(error) is InvalidRequest and "embeddings" in dialect.abilities:
            request = EmbedRequest(prompt_ids=array("i", word.prompt_ids[-1:]) * size)
            error = (await _ask(start, dialect, request, seconds)).error
        if isinstance(error, PromptTooLong) and error.limit:
            return facts._replace(context_size=error.limit, room=error.limit)
        if error is None:
            return facts._replace(room=size)
    return facts


async def _learn_prefix(start: Start, dialect: Dialect, seconds: float) -> Ids | None:
    """The tokens that the backend prepends to a prompt, inferred from its prompt token count.

    Versions of transformers disagree on whether tokenizer_config.json can ask for a BOS.
    """
    tokenizer, prompt = dialect.tokenizer, "Hello"
    chunks = (await _ask(start, dialect, tiny_request(dialect, prompt), seconds)).chunks
    count = max((c.prompt_tokens or 0 for c in chunks if not isinstance(c, PromptChunk)), default=0)
    own_count = len(tokenizer.encode_prompt(prompt, add_special_tokens=False))
    adds_nothing = not (tokenizer.prefix or tokenizer.suffix)
    if count == own_count + 1 and adds_nothing and tokenizer.bos_id is not None:
        return (tokenizer.bos_id,)
    return () if count == own_count else None


async def _ask(start: Start, dialect: Dialect, request: Request, seconds: float) -> Recording:
    """Run a request, and try again a few times if the backend is only too busy to answer it."""
    waits = iter(RETRY_AFTER_S)
    while True:
        encoded = await asyncio.to_thread(dialect.encode, request)
        recording = await Recording.of(start, encoded, seconds)
        is_busy = isinstance(recording.error, Overloaded | BackendTimeout)
        if not is_busy or (wait_s := next(waits, None)) is None:
            return recording
        await asyncio.sleep(wait_s)
