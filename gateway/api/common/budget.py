"""The limit on how much memory one worker gives to request bodies and long unstreamed replies."""

import asyncio
from functools import partial

from gateway import request_context
from gateway.api.common.encoding import LongJsonResponse
from gateway.config.settings import ServerSettings
from gateway.errors import Overloaded
from gateway.generation.admission import Admission
from gateway.request_context import RequestContext
from gateway.scheduler import Claim, Pool, Scheduler

# The bytes of each request body that are exempt from the budget, so that small requests are served
# however much the large ones hold.
FREE_BYTES = 64 * 1024
# A reply's JSON is exempt up to this size. The rest counts at a discount, because a byte of the
# budget stands for a byte of a request's body, which takes about this many bytes of memory.
FREE_JSON_BYTES, MEMORY_PER_BYTE = 256 * 1024, 16
NO_MEMORY = (
    "The gateway has no memory for so long an unstreamed reply now (--body-budget-mib). Ask for "
    "less, or try again shortly."
)
BUDGET_FULL = (
    "The gateway holds too many large requests (--body-budget-mib) to take one of this size now. "
    "Try again shortly."
)


class BodyBudget:
    """Counts each body from its first byte until its reply ends, since its prompt lives as long.

    A request may have at most half of the room that is left. So the largest are refused first, and
    a body that has begun to arrive can always be finished.
    """

    def __init__(self, size: int, admission: Admission) -> None:
        self.pool, self._scheduler = Pool("memory for its body", size), Scheduler()
        self._admission = admission
        self._bodies: dict[RequestContext, Claim] = {}
        self._replies: dict[RequestContext, Claim] = {}

    def configure(self, settings: ServerSettings) -> None:
        self._scheduler.max_queue = settings.max_queue
        # A body is not read while it waits, so it must be refused before the client is cut off.
        self._max_wait_s = min(settings.queue_timeout, settings.client_timeout / 2)

    async def cover(
        self, received: int, expected: int, client_left: asyncio.Future[None] | None = None
    ) -> None:
        """Hold room for the bytes received of the current request's body, of `expected` in all.

        Bytes that are only announced hold nothing, unless the request has had to wait for them.
        """
        received, expected = max(received - FREE_BYTES, 0), expected - FREE_BYTES
        if expected <= 0:
            return
        claim = self._claim(self._bodies, request_context.current())
        if expected <= (held := claim.held.get(self.pool, 0)):
            return
        needs = {self.pool: 2 * expected - held}
        if not claim.try_take(needs):
            if not self._scheduler.max_queue:
                raise Overloaded(BUDGET_FULL)
            drop = partial(self._drop_request_behind, claim.context)
            await claim.take(needs, self._max_wait_s, client_left=client_left, make_room=drop)
            received = expected
        claim.give_back({self.pool: claim.held[self.pool] - received})

    def hold_reply(self, context: RequestContext, size: int) -> bool:
        """Hold at least this much for a request's reply, if that fits now. A reply cannot wait."""
        claim = self._claim(self._replies, context)
        if size <= (held := claim.held.get(self.pool, 0)):
            return True
        while 2 * size > self.pool.room_for(claim.caller) + held:
            if not self._drop_request_behind(context):
                return False
        claim.hold({self.pool: size - held})
        return True

    def hold_json(self, response: LongJsonResponse) -> None:
        """Hold room for the current request's reply until its client has read it, or raise.

        A short body can have a long reply, such as a list of its tokens or many echoes of it.
        """
        size = (int(response.headers["content-length"]) - FREE_JSON_BYTES) // MEMORY_PER_BYTE
        if size > 0 and not self.hold_reply(request_context.current(), size):
            raise Overloaded(NO_MEMORY)

    def _claim(self, claims: dict[RequestContext, Claim], context: RequestContext) -> Claim:
        if context not in claims:
            claims[context] = Claim(self._scheduler, context)
            context.on_end.append(partial(self._release, context))
        return claims[context]

    def _release(self, context: RequestContext) -> None:
        for claims in (self._bodies, self._replies):
            if claim := claims.pop(context, None):
                claim.give_back()

    def _drop_request_behind(self, context: RequestContext) -> bool:
        """Free the body of a request that is queued for a stream, and must give way to this one."""
        if dropped := self._admission.drop_for(context, self._bodies):
            self._release(dropped)
        return bool(dropped)
