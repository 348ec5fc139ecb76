"""Running short generations directly on a replica, to see how the backend itself behaves.

The gateway's own enforcement of stops and limits is bypassed, since it would hide a fault.
"""

from typing import Any

from gateway.request import GenerateRequest, Rules
from gateway.stream import Stream
from gateway.tokenizer import Tokenizer
from gateway.triton.chunks import IdChunk, TextChunk
from gateway.triton.dialects.base import BackendStops, Dialect
from gateway.triton.own_requests import Recording
from gateway.triton.replica import Replica

# A backend that sends this many responses past its token limit is assumed never to end.
MAX_EXTRA_RESPONSES = 8


class RawOutput:
    """The output of a test generation, exactly as the backend sent it."""

    def __init__(self, recording: Recording, tokenizer: Tokenizer) -> None:
        id_chunks = [chunk for chunk in recording.chunks if isinstance(chunk, IdChunk)]
        text_chunks = [chunk for chunk in recording.chunks if isinstance(chunk, TextChunk)]
        texts = [chunk.text for chunk in text_chunks if chunk.text]
        self.rpc, self.has_ended = recording.rpc, recording.chunks[-1].final
        self.cached_tokens = recording.chunks[0].cached_tokens
        self.ids = [token_id for chunk in id_chunks for token_id in chunk.ids]
        self.pieces = [tokenizer.piece(i) for i in self.ids if i not in tokenizer.special_ids]
        self.pieces += texts
        self.text = b"".join(self.pieces).decode(errors="replace")
        # The number of generated tokens, or 0 if the backend does not reveal it.
        self.counted = len(self.ids) + sum(chunk.tokens or 0 for chunk in text_chunks)
        self.responses = sum(bool(chunk.ids) for chunk in id_chunks) + len(texts)


class ReplicaClient:
    """Sends test generations to one replica."""

    def __init__(self, replica: Replica, dialect: Dialect, timeout_s: float) -> None:
        self.replica, self.dialect, self._timeout_s = replica, dialect, timeout_s

    async def run(
        self, prompt: str, rules: Rules, *, most_responses: int | None = None, **fields: Any
    ) -> RawOutput:
        """Run a test generation for at most `most_responses`. Raises if the backend fails."""
        tokenizer = self.dialect.tokenizer
        ids = tokenizer.encode_prompt(prompt)
        request = GenerateRequest(prompt_ids=ids, prompt_text=prompt, rules=rules, **fields)
        encoded = self.dialect.encode(request, BackendStops.of(Stream(tokenizer, ids, rules)))
        most = most_responses or rules.max_new_tokens + MAX_EXTRA_RESPONSES
        recording = await Recording.of(self.replica.start, encoded, self._timeout_s, most)
        if recording.error:
            raise recording.error
        return RawOutput(recording, tokenizer)
