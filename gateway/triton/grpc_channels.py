"""Resolving Triton's host names, and opening gRPC channels to it with or without TLS."""

import asyncio
import socket
import ssl

import grpc

from gateway.config.settings import BackendSettings
from gateway.errors import SetupError

OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # Reconnect quickly. gRPC's default back-off grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Share no connections between channels, so that a new channel connects at once and does not
    # inherit another's reconnect back-off for the same address.
    ("grpc.use_local_subchannel_pool", 1),
    # Backpressure: fix each stream's receive window at 256 kB. gRPC's bandwidth probe would raise
    # it to megabytes.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 256 * 1024),
    # Ignore HTTP_PROXY, which is set for downloads from the model hub and not for Triton.
    ("grpc.enable_http_proxy", 0),
]


async def resolve(name: str) -> set[str]:
    """The addresses of HOST:PORT. IPv6 is used only if there is no IPv4, to avoid duplicates."""
    host, _, port = name.rpartition(":")
    found = await asyncio.get_running_loop().getaddrinfo(
        host.strip("[]"), port, type=socket.SOCK_STREAM
    )
    ipv4 = {f"{address[0]}:{port}" for family, *_, address in found if family == socket.AF_INET}
    return ipv4 or {f"[{address[0]}]:{port}" for *_, address in found}


def open_channel(name: str, address: str, tls: grpc.ChannelCredentials | None) -> grpc.aio.Channel:
    # Send the host name and not the IP address, since certificates and proxies go by the name.
    options = [*OPTIONS, ("grpc.default_authority", name)]
    if tls is None:
        return grpc.aio.insecure_channel(address, options)
    options.append(("grpc.ssl_target_name_override", name.rpartition(":")[0].strip("[]")))
    return grpc.aio.secure_channel(address, tls, options)


def credentials(settings: BackendSettings) -> grpc.ChannelCredentials | None:
    """The TLS credentials that the settings ask for, or None for a plaintext connection."""
    ca, cert, key = settings.triton_ca, settings.triton_cert, settings.triton_key
    if not (settings.triton_tls or ca or cert or key):
        return None
    if bool(cert) != bool(key):
        raise SetupError("Mutual TLS needs both --triton-cert and --triton-key.")
    try:  # Test the PEM files first, since gRPC would fail without naming the bad one.
        context = ssl.create_default_context(cafile=ca)
        if cert:
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        files = ", ".join(str(file) for file in (ca, cert, key) if file)
        raise SetupError(f"Cannot use {files} as PEM files for TLS: {error.strerror}.") from error
    pems = (file.read_bytes() if file else None for file in (ca, key, cert))
    return grpc.ssl_channel_credentials(*pems)
