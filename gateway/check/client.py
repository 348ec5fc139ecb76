"""Running short generations directly on a replica, to see how the backend itself behaves.

The gateway's own enforcement of stops and limits is bypassed, since it would hide a fault.
"""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from gateway.errors import BackendTimeout, GatewayError
from gateway.generation.failover import backend_request_for
from gateway.request import Request, Rules
from gateway.stream import Stream
from gateway.triton.dialects.base import Chunk, Dialect, IdChunk
from gateway.triton.replica import Replica
from gateway.triton.rpc import Rpc

# A backend that sends this many responses past its token limit is assumed never to end.
MAX_EXTRA_RESPONSES = 8


@dataclass
class Output:
    """Collects the raw output of one RPC."""

    dialect: Dialect
    responses_left: int
    ids: list[int] = field(default_factory=list)
    pieces: list[bytes] = field(default_factory=list)
    counted: int | None = None  # The number of generated tokens, if the backend reveals it.
    responses: int = 0  # The number of responses that had ids or text.
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    over: asyncio.Event = field(default_factory=asyncio.Event)
    error: GatewayError | None = None

    @property
    def text(self) -> str:
        return b"".join(self.pieces).decode(errors="replace")

    def on_chunk(self, chunk: Chunk) -> None:
        tokenizer = self.dialect.tokenizer
        if isinstance(chunk, IdChunk):
            self.ids += chunk.ids
            self.pieces += [tokenizer.piece(i) for i in chunk.ids if i not in tokenizer.special_ids]
            self.counted = len(self.ids)
        else:
            self.pieces += [chunk.text] if chunk.text else []
            self.counted = (
                self.counted if chunk.tokens is None else (self.counted or 0) + chunk.tokens
            )
        self.responses += bool(chunk.ids if isinstance(chunk, IdChunk) else chunk.text)
        self.responses_left -= 1
        self.begun.set()
        if chunk.final or self.responses_left <= 0:
            self.over.set()

    def on_failure(self, error: GatewayError) -> None:
        self.error = error
        self.begun.set()
        self.over.set()

    def on_replica_frozen(self) -> None:
        self.on_failure(BackendTimeout("Triton stopped answering."))


class ReplicaClient:
    """Sends test generations to one replica."""

    def __init__(self, replica: Replica, dialect: Dialect, timeout_s: float) -> None:
        self.replica, self.dialect, self._timeout_s = replica, dialect, timeout_s

    def start(self, prompt: str, rules: Rules, **fields: Any) -> tuple[Output, Rpc]:
        tokenizer = self.dialect.tokenizer
        ids = tuple(tokenizer.encode_prompt(prompt))
        request = Request(prompt_ids=ids, prompt_text=prompt, rules=rules, **fields)
        encoded = self.dialect.encode(backend_request_for(request, Stream(tokenizer, ids, rules)))
        output = Output(self.dialect, rules.max_new_tokens + MAX_EXTRA_RESPONSES)
        return output, self.replica.start(encoded, output)

    async def run(self, prompt: str, rules: Rules, **fields: Any) -> Output:
        """A whole generation."""
        output, rpc = self.start(prompt, rules, **fields)
        await self.wait(output, output.over, rpc)
        return output

    async def wait(self, output: Output, event: asyncio.Event, rpc: Rpc) -> None:
        """Wait for `event`, stop the generation, and raise the backend's error if there was one."""
        try:
            await asyncio.wait_for(event.wait(), self._timeout_s)
        except TimeoutError:
            raise BackendTimeout(f"A short generation took over {self._timeout_s:g} s.") from None
        finally:
            rpc.stop()
        if output.error:
            raise output.error
