"""Which replica one generation runs on, and when it may move to another."""

import secrets
from contextlib import suppress
from dataclasses import replace

from gateway import logs
from gateway.errors import BackendUnavailable, GatewayError, InvalidRequest, Overloaded, ReplicaLost
from gateway.model.model import Model
from gateway.observability import tracing
from gateway.observability.telemetry import RequestTelemetry
from gateway.request import Request
from gateway.stream import Stream
from gateway.triton.dialects.base import BackendRequest, Dialect, EncodedRequest
from gateway.triton.replica import Replica
from gateway.triton.rpc import Listener, Rpc

MAX_REPLICAS_TRIED = 3
# One may be chance. After two it may be this request that kills them, so it goes no further.
MAX_REPLICAS_LOST = 2


def backend_request_for(request: Request, stream: Stream) -> BackendRequest:
    # A `stop` request goes by this id, so no caller may choose it. v0.9 needs a letter first.
    job_id = f"g{secrets.token_hex(8)}-{logs.request_id.get()}"
    return BackendRequest(job_id, request, stream.end_id, stream.stop_words, stream.stop_strings)


class Failover:
    """Making one may refuse the request, but sends nothing."""

    def __init__(self, model: Model, request: Request, stream: Stream) -> None:
        self._model, self._request, self._stream = model, request, stream
        self._job = backend_request_for(request, stream)
        dialect = model.fleet.ready_dialect()
        self._exchanges: dict[Dialect, EncodedRequest] = {dialect: dialect.exchange(self._job)}
        self._tried: list[Replica] = []  # Since the last token.
        self._lost = 0
        self._rpc: Rpc | None = None
        self._resumable = self.resumed = False

    def send(self, listener: Listener, record: RequestTelemetry) -> bool:
        """To the least busy replica that it has not tried, if there is one that can take it."""
        while len(self._tried) < MAX_REPLICAS_TRIED:
            replica = self._model.fleet.least_busy(but_not=self._tried)
            if not (replica and (dialect := replica.dialect)):
                break
            self._tried.append(replica)
            with suppress(InvalidRequest):  # It runs another release or dialect, which cannot.
                exchange = self._exchanges.pop(dialect, None) or dialect.exchange(self._job)
                self._rpc = replica.start(exchange, listener, tracing.headers_for(record.span))
                self._resumable = dialect.resumes and not self._request.grammar
                record.replicas.append(replica.address)
                return True
        return False

    def move(
        self, error: GatewayError, listener: Listener, record: RequestTelemetry, *, begun: bool
    ) -> bool:
        """After an error, tries another replica. `begun` says that tokens have come."""
        self._lost += isinstance(error, ReplicaLost)
        if (
            not isinstance(error, BackendUnavailable | Overloaded)
            or self._lost >= MAX_REPLICAS_LOST
        ):
            return False
        if begun:
            if not (self._model.settings.resume and self._resumable):
                return False
            prompt_ids, rules = self._stream.resume()
            if prompt_ids != self._job.request.prompt_ids:
                del self._tried[:-1]  # Those that were full then may have room now.
            rest = replace(self._request, prompt_ids=prompt_ids, prompt_text=None, rules=rules)
            self._job, self._exchanges, self.resumed = (
                backend_request_for(rest, self._stream),
                {},
                True,
            )
        if moved := self.send(listener, record):
            (self._model.metrics.resumes if begun else self._model.metrics.retries).inc()
        return moved

    def stop(self) -> None:
        if self._rpc:
            self._rpc.stop()
