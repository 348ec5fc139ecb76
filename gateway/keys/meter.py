"""Charging an API key for the tokens of one generation, while it runs."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from gateway.errors import GatewayError
from gateway.keys.keyring import Key
from gateway.keys.quotas import Quotas
from gateway.stream import Finish

TOKENS_PER_CHARGE = 32  # Output tokens are charged in bulk, because each charge has a cost.


class Counted(Protocol):
    """Something that is sent to the client, with the reply's token count at that point."""

    generated_tokens: int


C = TypeVar("C", bound=Counted)


class Meter:
    """Counts one generation's tokens toward an API key's quota and its metrics.

    The charge for a finished reply is its `usage`. That may leave out a prompt which several
    choices share, or the one token of a request that only warms the cache.
    """

    def __init__(
        self,
        key: Key,
        quotas: Quotas,
        model_name: str,
        prompt_tokens: int,
        *,
        has_prompt: bool,
        has_output: bool,
    ) -> None:
        self._key, self._quotas, self._metrics = key, quotas, key.metrics(model_name)
        self._prompt_tokens = prompt_tokens
        self._has_prompt, self._has_output = has_prompt, has_output
        self._generated_tokens = self._input_charged = self._output_charged = 0

    def note(self, generated_tokens: int) -> None:
        """Record the token count at each of the backend's responses. The first charges the prompt.

        The output is not charged here, because a stage of a chat reply may be discarded.
        """
        self._generated_tokens = generated_tokens
        if not self._input_charged:
            self._charge(self._prompt_tokens, 0)

    def charging(self, send: Callable[[C], None]) -> Callable[[C], None]:
        """A function like `send`, which also charges for the output that it sends."""

        def charge_and_send(update: C) -> None:
            if update.generated_tokens - self._output_charged >= TOKENS_PER_CHARGE:
                self._charge(self._prompt_tokens, update.generated_tokens)
            send(update)

        return charge_and_send

    def close(self, ending: Finish | GatewayError | None) -> None:
        """Charge the remaining tokens. The prompt is free only if an error preceded any output."""
        # Prefer the backend's prompt token count, as only it knows how many tokens an image takes.
        if isinstance(ending, Finish):
            self._charge(ending.prompt_tokens, ending.generated_tokens)
        elif ending is None or self._input_charged:
            self._charge(self._prompt_tokens, self._generated_tokens)

    def _charge(self, prompt_tokens: int, output_tokens: int) -> None:
        """Bring the charges up to these totals."""
        new_input = max(prompt_tokens - self._input_charged, 0)
        new_output = max(output_tokens - self._output_charged, 0)
        self._input_charged += new_input
        self._output_charged += new_output
        new_input, new_output = new_input * self._has_prompt, new_output * self._has_output
        self._metrics.input_tokens.inc(new_input)
        self._metrics.output_tokens.inc(new_output)
        self._quotas.charge(self._key.settings, new_input + new_output)
