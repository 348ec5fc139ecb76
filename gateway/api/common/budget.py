"""The limit on how many bytes of request bodies one worker holds at once."""

from gateway.errors import Overloaded

# The bytes of each request body that are exempt from the worker's memory budget for bodies, so that
# small requests are served however much the large ones hold.
FREE_BYTES = 64 * 1024
BODY_CLAIM = "gateway.body_claim"  # The ASGI scope key of a request's share of the body budget.


class BodyBudget:
    """How many more bytes of request bodies a worker may hold.

    A body counts from its first byte until its reply ends, because its prompt lives as long.
    """

    def __init__(self, size: int) -> None:
        self.left = size


class Claim:
    """One request's share of the memory budget for bodies: bytes received, not bytes announced."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget, self._held = budget, 0

    def check(self, body_bytes: int) -> None:
        """Refuse a request body that would take more than half of the memory budget that is left.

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
