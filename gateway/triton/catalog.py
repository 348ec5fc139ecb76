"""Asking Triton about its models with blocking calls, as the gateway must before it serves any."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from gateway.config.settings import BackendSettings
from gateway.errors import SetupError
from gateway.triton import grpc_channels
from gateway.triton.dialects import related_models

TIMEOUT_S = 2.0


class Undecided(SetupError):
    """Triton cannot say yet what to serve, and may later."""


class TritonDown(Undecided):
    """No replica answers."""


class Catalog:
    """The models of one Triton server."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)

    def is_live(self) -> bool:
        try:
            self._stub.ServerLive(service_pb2.ServerLiveRequest(), timeout=TIMEOUT_S)
        except grpc.RpcError:
            return False
        return True

    def names(self) -> list[str]:
        """Every model in any state. Empty if Triton restricts its index."""
        try:
            index = self._stub.RepositoryIndex(
                service_pb2.RepositoryIndexRequest(), timeout=TIMEOUT_S
            )
        except grpc.RpcError:
            return []
        return sorted({model.name for model in index.models})

    def with_related(self, config: Any) -> list[Any]:
        """A model's config, and those of the models that it works with."""
        return [config, *filter(None, map(self.config, related_models(config)))]

    def config(self, name: str) -> Any:
        """A model's config, or None unless it is loaded."""
        try:
            request = service_pb2.ModelConfigRequest(name=name)
            return self._stub.ModelConfig(request, timeout=TIMEOUT_S).config
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TritonDown("Triton has stopped answering.") from error
            return None


@contextmanager
def catalog_of(settings: BackendSettings) -> Iterator[Catalog]:
    """The catalog of the first replica that answers."""
    tls = grpc_channels.credentials(settings)
    for name in settings.triton:
        with grpc_channels.open_blocking_channel(name, tls) as channel:
            if (catalog := Catalog(channel)).is_live():
                yield catalog
                return
    raise TritonDown(
        f"Triton at {', '.join(settings.triton)} does not answer: check that it is running, and "
        "that this is its gRPC port, usually 8001."
    )
