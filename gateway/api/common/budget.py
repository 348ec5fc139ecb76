"""The limit on how many bytes of request bodies one worker holds at once."""

from gateway.errors import Overloaded

# This much of each body is not counted, so small requests are served whatever large ones hold.
FREE_BYTES = 64 * 1024
BODY_CLAIM = "gateway.body_claim"  # The ASGI scope key of a request's Claim.


class BodyBudget:
    """Counts each body from its first byte until its reply ends, since its prompt lives as long."""

    def __init__(self, size: int) -> None:
        self.left = size


class Claim:
    """One request's share of the budget. It counts bytes that came, and not bytes announced."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget, self._held = budget, 0

    def check(self, body_bytes: int) -> None:
        """Raise unless a body of this size would leave as much of the budget as it takes.

        So the largest bodies are refused first, and cannot shut out smaller ones.
        """
        if 2 * (body_bytes - FREE_BYTES) > self._budget.left + self._held:
            raise Overloaded(
                "The gateway holds too many large requests to take one of this size now. Try again "
                "shortly."
            )

    def resize(self, body_bytes: int) -> None:
        self.check(body_bytes)
        held = max(body_bytes - FREE_BYTES, 0)
        self._budget.left -= held - self._held
        self._held = held
