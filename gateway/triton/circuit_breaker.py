"""Noticing a replica that says it is ready but cannot generate, and noticing its recovery."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Literal

from gateway.errors import (
    BackendError,
    BackendTimeout,
    EngineDead,
    GatewayError,
    InvalidRequest,
    Overloaded,
)

log = logging.getLogger(__name__)

ERRORS_BEFORE_CANARY = 3
FIRST_BACK_OFF_S, LONGEST_BACK_OFF_S = 1.0, 30.0


class CircuitBreaker:
    """Takes a Triton replica out of service while its generations fail.

    An error can be the fault of the request, so errors only make a replica `suspect`. It then gets
    a canary, which is a tiny generation of the gateway's own. It is `sick` for as long as canaries
    fail, and these are sent with exponential back-off.
    """

    def __init__(
        self, address: str, run_canary: Callable[[], Awaitable[GatewayError | None]]
    ) -> None:
        self._address, self._run_canary = address, run_canary
        self.state: Literal["healthy", "suspect", "sick"] = "healthy"
        # Whether the replica has sent output for any request since the last canary was sent.
        self.has_seen_output = False
        self._errors_in_a_row = 0
        self._canaries: asyncio.Task[None] | None = None

    def record(self, error: GatewayError | None) -> None:
        """Record how a generation on this replica ended: with an error, or None for success."""
        if error is None:
            self.reset()
        elif isinstance(error, BackendError | BackendTimeout | EngineDead):
            self._errors_in_a_row += 1
            if isinstance(error, EngineDead):
                self._set_aside()
            elif isinstance(error, BackendError) and self._errors_in_a_row < ERRORS_BEFORE_CANARY:
                return
            if self._canaries is None:
                self.state = "suspect" if self.state == "healthy" else self.state
                # Use an empty context, so that test generations don't log the failed request's id.
                self._canaries = asyncio.create_task(self._send_canaries(), context=Context())

    def reset(self) -> None:
        if self.state == "sick":
            log.info("Triton at %s generates again, and is back in service.", self._address)
        self.state, self._errors_in_a_row = "healthy", 0
        self.close()

    def close(self) -> None:
        if self._canaries:
            self._canaries.cancel()
            self._canaries = None

    def _set_aside(self) -> None:
        if self.state != "sick":
            log.warning(
                "Triton at %s cannot generate, and is set aside until a test generation succeeds. "
                "See its log, and restart it if its engine has died.",
                self._address,
            )
        self.state = "sick"

    async def _canary_passes(self) -> bool:
        self.has_seen_output = False
        try:
            error = await self._run_canary()
        except Exception:  # Catch any error, or the loop of test generations would end for good.
            log.exception("Unexpected error in a test generation")
            return False
        # A test generation may time out in a busy replica's queue, so other output counts as a
        # pass.
        if isinstance(error, BackendTimeout):
            return self.has_seen_output
        # A replica that refuses the test generation has shown that it is alive.
        return isinstance(error, InvalidRequest | Overloaded | None)

    async def _send_canaries(self) -> None:
        back_off_s = FIRST_BACK_OFF_S
        while not await self._canary_passes():
            self._set_aside()
            await asyncio.sleep(back_off_s)
            back_off_s = min(2 * back_off_s, LONGEST_BACK_OFF_S)
        self.reset()
