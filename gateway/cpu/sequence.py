"""One request in the CPU engine's running batch."""

from concurrent.futures import Future
from math import inf
from typing import Protocol

from torch import Tensor

from gateway.cpu.lora import LoadedAdapter
from gateway.cpu.model_runner import KvCache
from gateway.cpu.prefix_cache import PrefixCache
from gateway.cpu.request import EngineRequest
from gateway.cpu.sampling import Sampler
from gateway.guides import FastForward, Guide, GuideLogitsProcessor


class ResponseSender(Protocol):
    """The interface through which the CPU engine sends one request's responses to its caller."""

    def respond(self, ids: list[int], log_probs: list[float] | None, final: bool) -> None: ...
    def add_logits(self, output: str, rows: Tensor) -> None:
        """Add rows of logits to the named output tensor of the request's next response."""

    def fail(self, message: str) -> None: ...
    def note_reuse(self, tokens: int) -> None: ...
    def is_cancelled(self) -> bool: ...


class RunningSequence:
    """The state of one request in the running batch: its tokens, KV cache, sampler and guide."""

    def __init__(
        self,
        request_id: str,
        request: EngineRequest,
        sender: ResponseSender,
        guide: Future[Guide] | None,
        adapter: LoadedAdapter | None,
    ) -> None:
        self.request_id, self.sender, self.cache = request_id, sender, KvCache(adapter)
        self.stop_requested = self.begun = self.ended = False
        self._request, self._sampler, self._guide = request, Sampler(request), guide
        self._mask: GuideLogitsProcessor | None = None
        self._forced: FastForward | None = None
        self._ids = list(request.prompt)
        self._log_probs: list[float] = []
        self._sent = 0 if request.echo else len(request.prompt)

    @property
    def ready(self) -> bool:
        return self._guide is None or self._guide.done()

    def generated(self) -> list[int]:
        return self._ids[len(self._request.prompt) :]

    def uncached(self) -> list[int]:
        """The ids that are not yet in the KV cache, and so are input for the next forward pass."""
        return self._ids[self.cache.length :]

    def uncached_prompt_tokens(self) -> int:
        return len(self._request.prompt) - self.cache.length

    @property
    def needs_all_logits(self) -> bool:
        return self._request.context_logits and self.uncached_prompt_tokens() > 0

    def begin(self, prefixes: PrefixCache, fast_forward: bool) -> None:
        self.begun, request = True, self._request
        # Tokens from the prefix cache and fast-forwarded tokens get no logits, so each feature is
        # off for a request that needs those logits.
        if not request.context_logits:
            self.cache = prefixes.longest_match(self._ids, self.cache.adapter)
        fast_forward &= not (request.context_logits or request.generation_logits)
        self.sender.note_reuse(self.cache.length)
        if self._guide:
            self._mask = GuideLogitsProcessor(self._guide.result())
            self._forced = FastForward(self._guide.result()) if fast_forward else None
            self._write_and_respond()

    def advance(self, logits: Tensor) -> None:
        """Sample the next token, append any tokens that the guide forces, and respond."""
        scores = self._sampler.scores(logits, self._ids)
        if self._mask:
            scores = self._mask(self.generated(), scores)
        token_id = self._sampler.choose(scores)
        if scores[token_id] == -inf:
            raise ValueError("no token is allowed")
        log_prob = float(scores.log_softmax(0)[token_id]) if self._request.log_probs else 0.0
        if self._request.generation_logits and token_id != self._request.end_id:
            self.sender.add_logits("generation_logits", logits[None])
        self._append(token_id, log_prob)
        self._write_and_respond()

    def keep_cache(self, prefixes: PrefixCache) -> None:
        prefixes.keep(self._ids, self.cache)

    def end(self) -> None:
        self.ended = True
        self._respond()

    def fail(self, message: str) -> None:
        self.ended = True
        self.sender.fail(message)

    def _write_and_respond(self) -> None:
        while self._forced and not self.ended and (forced := self._forced(self.generated())):
            for token_id in forced:
                if not self.ended:
                    self._append(token_id, 0.0)  # A token that a grammar forces has log prob 0.
        size = self._request.tokens_per_response
        if size and not self.ended and len(self._ids) - self._sent >= size:
            self._respond()

    def _append(self, token_id: int, log_prob: float) -> None:
        request, ids = self._request, self._ids
        if token_id == request.end_id:
            # TensorRT-LLM signals EOS by a last response with no ids, so flush unsent ids first.
            if request.tokens_per_response and self._sent < len(ids):
                self._respond()
            self.end()
            return
        ids.append(token_id)
        self._log_probs.append(log_prob)
        at_stop_word = any(ids[-len(word) :] == word for word in request.stop_words)
        if at_stop_word or len(self._log_probs) == request.limit:
            self.end()

    def _respond(self) -> None:
        ids, self._sent = self._ids[self._sent :], len(self._ids)
        self.sender.respond(ids, self._log_probs if self._request.log_probs else None, self.ended)
