"""Limits on a connection, and the HTTP that unusual clients and proxies speak."""

import asyncio
import json
import urllib.request
from contextlib import AsyncExitStack

import pytest

from gateway.server.protocol import MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED
from gateway.server.serving import server_config
from tests.support.gateway import running_gateway
from tests.support.sockets import connection_to, post

LIVE = b"GET /live HTTP/1.1\r\n\r\n"


def head_of(size):
    return b"GET /live HTTP/1.1\r\nx: %b\r\n\r\n" % (b"a" * (size - len(LIVE) - 5))


@pytest.mark.parametrize(
    "head",
    [
        head_of(MAX_HEAD_BYTES + 1),
        head_of(40_000_000),
        b"GET /" + b"a" * MAX_HEAD_BYTES,
        b"GET /live HTTP/1.1\r\n" + b"a: b\r\n" * (MAX_HEADERS + 1) + b"\r\n",
    ],
    ids=["one byte over", "40 MB", "an unfinished request line", "many headers"],
)
async def test_a_head_over_the_limit_gets_431(gateway, head):
    async with connection_to(gateway, head_of(MAX_HEAD_BYTES)) as connection:
        assert (await connection.reply())[0] == 200
        await connection.send(head)
        status, error = await connection.reply()
        assert (status, error["code"]) == (431, "too_large")
        assert await connection.is_closed()


async def test_trailers_have_the_limit_of_a_head(gateway):
    chunked = b"POST /generate HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nx: "
    async with connection_to(gateway, chunked) as connection:
        await asyncio.sleep(0.1)
        await connection.send(b"a" * MAX_HEAD_BYTES)
        assert (await connection.reply())[0] == 431


@pytest.mark.parametrize("data", [b"\x16\x03\x01 TLS", b"CONNECT a:1 HTTP/1.1\r\n\r\n"])
async def test_what_is_not_a_request_gets_400(gateway, data):
    async with connection_to(gateway, data) as connection:
        assert (await connection.reply())[0] == 400


@pytest.mark.parametrize("offer", [b"h2c", b"websocket", b"TLS/1.2, other"])
@pytest.mark.parametrize("piece", [1, 10_000])
async def test_an_upgrade_offer_is_ignored(gateway, script, offer, piece):
    headers = b"Connection: Upgrade\r\nUpgrade: %b\r\n" % offer
    two = post({"inputs": script(" hi").prompt}, headers=headers) * 2
    async with connection_to(gateway) as connection:
        for start in range(0, len(two), piece):
            await connection.send(two[start : start + piece])
            await asyncio.sleep(0.001)
        for _ in range(2):
            assert (await connection.reply())[1]["generated_text"] == " hi"


async def test_http_1_0_gets_a_stream_without_chunks(gateway, script):
    request = post({"inputs": script(" hi").prompt, "stream": True}).replace(b"1.1", b"1.0", 1)
    async with connection_to(gateway, request) as connection:
        head, body = (await connection.reader.read()).split(b"\r\n\r\n")
    assert b"chunked" not in head
    events = [json.loads(event.removeprefix(b"data: ")) for event in body.split(b"\n\n")[:-1]]
    assert events[-1]["generated_text"] == " hi"


async def test_pipelining_has_a_limit(gateway):
    async with connection_to(gateway, LIVE * MAX_PIPELINED) as connection:
        assert {(await connection.reply())[0] for _ in range(MAX_PIPELINED)} == {200}
        await connection.send(LIVE * 2 * MAX_PIPELINED)
        assert await connection.is_closed()


async def test_an_idle_connection_is_kept_for_keep_alive_and_not_for_client_timeout(triton):
    async with (
        running_gateway(triton.address, client_timeout=0.2) as gateway,
        connection_to(gateway, LIVE) as idle,
    ):
        await idle.reply()
        async with connection_to(gateway, LIVE[:5]) as slow:
            assert await slow.is_closed()
        await idle.send(LIVE)
        assert (await idle.reply())[0] == 200
    settings = gateway.model.settings
    assert server_config(settings, list).timeout_keep_alive == settings.keep_alive > 5


@pytest.mark.parametrize("late_bytes", [0, 5])
async def test_an_idle_connection_is_closed_also_after_an_early_refusal(triton, late_bytes):
    async with (
        running_gateway(triton.address, keep_alive=1, api_key="k", client_timeout=600) as gateway,
        connection_to(gateway, post({}, missing=late_bytes)) as connection,
    ):
        assert (await connection.reply())[0] == 401
        await connection.send(b" " * late_bytes)
        assert await connection.is_closed()


async def test_waiting_connections_make_room_and_running_streams_stay(
    triton, script, monkeypatch, caplog
):
    monkeypatch.setattr("gateway.server.connections.SPARE_CONNECTIONS", 2)
    async with running_gateway(triton.address, max_streams=2) as gateway, AsyncExitStack() as stack:
        played = script(" one two", gate_at=1)
        stream = gateway.follow(played)
        await stream.reaches(1)
        waiting = [
            await stack.enter_async_context(connection_to(gateway, data))
            for data in [b"", b"GET /", post({}, missing=5), b"", b""]
        ]
        assert (await gateway.get("/live")).is_success
        assert [await connection.is_closed() for connection in waiting[:3]] == [True] * 3
        played.open_gate()
        assert (await stream)[-1]["generated_text"] == " one two"
    assert caplog.text.count("limit of 4 connections") == 1


async def test_a_client_that_closes_its_connections_still_gets_an_early_refusal(gateway):
    def post_as_urllib_does():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(urllib.error.HTTPError) as refusal:
            opener.open(f"{gateway.url}/generate", b" " * 17 * 2**20)
        return refusal.value.status

    assert await asyncio.to_thread(post_as_urllib_does) == 413
