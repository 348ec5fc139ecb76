"""Charging an API key for the tokens of one generation, while it runs."""

from gateway.errors import GatewayError
from gateway.keys.keyring import Key
from gateway.keys.quotas import Quotas
from gateway.stream import Finish

TOKENS_PER_CHARGE = 32  # Output tokens are charged in bulk, because each charge takes a lock.


class Meter:
    """Counts one generation's tokens toward an API key's quota and its metrics."""

    def __init__(self, key: Key, quotas: Quotas, model_name: str, prompt_tokens: int) -> None:
        self._key, self._quotas, self._metrics = key, quotas, key.metrics[model_name]
        self._prompt_tokens = prompt_tokens
        self._generated_tokens = self._input_charged = self._output_charged = 0

    def count(self, generated_tokens: int) -> None:
        """Record the output token count at each response. The first call charges the prompt."""
        self._generated_tokens = generated_tokens
        if not self._input_charged or generated_tokens - self._output_charged >= TOKENS_PER_CHARGE:
            self._charge(self._prompt_tokens)

    def close(self, ending: Finish | GatewayError | None) -> None:
        """Charge the remaining tokens. The prompt is free only if an error preceded any output."""
        # Prefer the backend's prompt token count, as only it knows how many tokens an image takes.
        if isinstance(ending, Finish):
            self._charge(max(ending.prompt_tokens, self._prompt_tokens))
        elif ending is None or self._input_charged:
            self._charge(self._prompt_tokens)

    def _charge(self, prompt_tokens: int) -> None:
        new_input = prompt_tokens - self._input_charged
        new_output = max(self._generated_tokens - self._output_charged, 0)
        self._input_charged, self._output_charged = prompt_tokens, self._generated_tokens
        self._metrics.input_tokens.inc(new_input)
        self._metrics.output_tokens.inc(new_output)
        self._quotas.charge(self._key.settings, new_input + new_output)
