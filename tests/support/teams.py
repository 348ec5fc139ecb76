"""Gateways with named keys, and a real Redis for them."""

import atexit
from contextlib import asynccontextmanager

from gateway.server.sockets import reserve
from tests.support.gateway import Client, command, running_gateway, workers_of
from tests.support.tokenizers import folder


def key(name, **limits):
    return {"name": name, "key": f"{name}-secret"} | limits


def as_team(gateway, name):
    client = Client(gateway.url)
    client.headers["authorization"] = f"Bearer {name}-secret"
    client.metrics_url = gateway.metrics_url
    return client


@asynccontextmanager
async def teams_of(triton, *keys, **settings):
    """A client for each of these keys, on one gateway."""
    async with running_gateway(triton.address, keys=list(keys), **settings) as gateway:
        clients = [as_team(gateway, each["name"]) for each in keys]
        try:
            yield clients
        finally:
            for client in clients:
                await client.aclose()


def config_text(triton, top="", **tables):
    """A config file. `models` and `keys` are lists of each table's lines."""
    lines = [f"port = 0\ntriton = '{triton.address}'\ntokenizer = '{folder('smollm2')}'", top]
    lines += [f"[[{kind}]]\n{table}" for kind, listed in tables.items() for table in listed]
    return "\n".join(lines)


@asynccontextmanager
async def serving_file(file, *flags):
    with command("serve", "--config", file, "--metrics-port", 0, *flags) as served:
        async with Client(await served.url()) as client:
            client.metrics_url = (await served.says(r"Metrics are at (\S+),"))[1]
            client.headers["connection"] = "close"  # So that each call may reach another worker.
            await client.get("/live")
            yield served, client


@asynccontextmanager
async def on_worker(served, worker):
    """Suspend all other workers, so that this one gets each new connection."""
    others = workers_of(served) - {worker}
    for other in others:
        other.suspend()
    try:
        yield
    finally:
        for other in others:
            other.resume()


def free_port():
    """A port for a server to listen on, which stays reserved so that no other test takes it."""
    reservation = reserve("127.0.0.1", 0)
    atexit.register(reservation.close)
    return reservation.getsockname()[1]


@asynccontextmanager
async def running_redis(port):
    flags = ["--bind", "127.0.0.1", "--port", port, "--save", ""]
    with command(*flags, executable="redis-server") as redis:
        await redis.says("Ready to accept connections")
        yield redis.process
