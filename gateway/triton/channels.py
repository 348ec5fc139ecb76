"""From the names of Triton servers to gRPC channels."""

import asyncio
import socket
import ssl
from pathlib import Path

import grpc

from gateway.errors import SetupError
from gateway.settings import BackendSettings

OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # gRPC's own back-off grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Every token would pay for it. Retries stay on: they hide a proxy's recycling of a connection.
    ("grpc.enable_channelz", 0),
    # What a stream may have unread. gRPC's probe would raise it to megabytes for each.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 256 * 1024),
    # A proxy variable is there for the model hub, not for Triton.
    ("grpc.enable_http_proxy", 0),
]


async def resolve(name: str) -> set[str]:
    """The addresses behind HOST:PORT. IPv4 alone if it has both, or a server would count twice."""
    host, _, port = name.rpartition(":")
    found = await asyncio.get_running_loop().getaddrinfo(
        host.strip("[]"), port, type=socket.SOCK_STREAM
    )
    ipv4 = {f"{address[0]}:{port}" for family, *_, address in found if family == socket.AF_INET}
    return ipv4 or {f"[{address[0]}]:{port}" for *_, address in found}


def open_channel(name: str, address: str, tls: grpc.ChannelCredentials | None) -> grpc.aio.Channel:
    # A certificate, and any proxy on the way, go by the name and not by its address.
    options = [*OPTIONS, ("grpc.default_authority", name)]
    if tls is None:
        return grpc.aio.insecure_channel(address, options)
    host = name.rpartition(":")[0].strip("[]")
    return grpc.aio.secure_channel(
        address, tls, [*options, ("grpc.ssl_target_name_override", host)]
    )


def credentials(settings: BackendSettings) -> grpc.ChannelCredentials | None:
    ca, cert, key = settings.triton_ca, settings.triton_cert, settings.triton_key
    if not (settings.triton_tls or ca or cert or key):
        return None
    if bool(cert) != bool(key):
        raise SetupError("Mutual TLS needs both --triton-cert and --triton-key.")
    try:  # gRPC would only fail each handshake, with no word of which file is wrong.
        context = ssl.create_default_context(cafile=ca)
        if cert:
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        files = ", ".join(str(file) for file in (ca, cert, key) if file)
        raise SetupError(f"Cannot use {files} as PEM files for TLS: {error.strerror}.") from error
    return grpc.ssl_channel_credentials(_read(ca), _read(key), _read(cert))


def _read(file: Path | None) -> bytes | None:
    return file.read_bytes() if file else None
