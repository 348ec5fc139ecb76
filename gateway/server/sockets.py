"""Listening sockets and their addresses."""

import os
import socket

from gateway.errors import SetupError


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family)
    except (OSError, TypeError) as error:
        errno = getattr(error, "errno", None) or 0
        no_host = "no such host; if it includes a port, give that in --port"
        reason = os.strerror(errno) if errno > 0 else no_host
        raise SetupError(
            f"Cannot listen on {host}:{port} ({reason}): choose another --host or {flag}."
        ) from error


def reserve(host: str, port: int) -> socket.socket:
    """A socket that holds a free port for a server that will listen on it later.

    It is bound and does not listen. So Linux picks the port for no other socket, but a server that
    names the port and sets SO_REUSEADDR, as gRPC does, can still listen on it.
    """
    with listen(host, port) as probe:
        family, address = probe.family, probe.getsockname()
    reservation = socket.socket(family)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(address)
    return reservation


def address_of(listener: socket.socket) -> str:
    """A socket's address as HOST:PORT, with an IPv6 host in brackets."""
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
