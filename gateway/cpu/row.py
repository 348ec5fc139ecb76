"""One request in the running batch, with all of its state."""

from typing import Protocol

from torch import Tensor

from gateway.cpu.network import Cache
from gateway.cpu.order import Order
from gateway.cpu.sampling import Sampler


class Client(Protocol):
    """The way back to whoever sent a request."""

    def respond(self, ids: list[int], log_probs: list[float] | None, final: bool) -> None: ...
    def fail(self, message: str) -> None: ...
    def is_cancelled(self) -> bool: ...


class Row:
    def __init__(self, request_id: str, order: Order, client: Client) -> None:
        self.request_id, self.client, self.cache = request_id, client, Cache()
        self.stop_requested = False
        self.ended = False
        self._order, self._sampler = order, Sampler(order)
        self._sequence = list(order.prompt)
        self._log_probs: list[float] = []
        self._sent = 0 if order.echo else len(order.prompt)

    @property
    def generated(self) -> int:
        return len(self._sequence) - len(self._order.prompt)

    def unread(self) -> list[int]:
        """The ids that are not yet in the KV cache."""
        return self._sequence[self.cache.length :]

    def advance(self, logits: Tensor) -> None:
        order = self._order
        scores = self._sampler.scores(logits, self._sequence)
        token_id = self._sampler.choose(scores)
        if token_id == order.end_id:
            self._end_of_text()
            return
        self._append(token_id, float(scores.log_softmax(0)[token_id]) if order.log_probs else 0.0)
        unsent = len(self._sequence) - self._sent
        if self.ended or (order.tokens_per_response and unsent >= order.tokens_per_response):
            self._respond()

    def end(self) -> None:
        self.ended = True
        self._respond()

    def fail(self, message: str) -> None:
        self.ended = True
        self.client.fail(message)

    def _end_of_text(self) -> None:
        # A stream shows the end of text by a response with no ids.
        if self._order.tokens_per_response and self._sent < len(self._sequence):
            self._respond()
        self.end()

    def _append(self, token_id: int, log_prob: float) -> None:
        order, sequence = self._order, self._sequence
        sequence.append(token_id)
        self._log_probs.append(log_prob)
        at_stop_word = any(sequence[-len(word) :] == word for word in order.stop_words)
        self.ended = at_stop_word or self.generated == order.limit

    def _respond(self) -> None:
        ids, self._sent = self._sequence[self._sent :], len(self._sequence)
        self.client.respond(ids, self._log_probs if self._order.log_probs else None, self.ended)
