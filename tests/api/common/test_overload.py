import asyncio
import json
import re
import socket
from collections import Counter
from contextlib import closing, suppress

import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from gateway import call_batcher
from gateway.server.sockets import address_of
from gateway.triton.dialects.engine import OUTPUTS
from gateway.triton.grpc_channels import open_channel
from gateway.triton.tensors import Signature
from tests.support.gateway import events_of, running_gateway
from tests.support.sockets import post
from tests.support.tokenizers import ids
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

COUNT = " one two three"


async def raw_client(gateway, data):
    host, port = gateway.url.removeprefix("http://").split(":")
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.setblocking(False)
    loop = asyncio.get_running_loop()
    await loop.sock_connect(connection, (host, int(port)))
    await loop.sock_sendall(connection, data)
    return connection


def ending_of(reply):
    is_streamed = reply.headers["content-type"] == "text/event-stream"
    last = events_of(reply)[-1] if is_streamed else reply.json()
    return last.get("code") or last["details"]["finish_reason"]


async def test_a_slot_is_freed_on_a_timeout(triton, script):
    async with running_gateway(triton.address, max_streams=1, token_timeout=0.1) as gateway:
        for stream in False, True, False:
            reply = await gateway.generate(script([], then="hang"), stream=stream)
            assert ending_of(reply) == "backend_timeout"


async def test_a_slot_is_freed_on_every_other_path(triton, script):
    async with running_gateway(triton.address, max_streams=3) as gateway:
        regex = {"grammar": {"type": "regex", "value": "[ a-z]+"}}
        endings = {
            "eos_token": (script(COUNT), {}),
            "length": (script(COUNT, honours_limit=False), {"max_tokens": 1}),
            "stop_sequence": (script(COUNT), {"stop": "wo"}),
            "stop_overrun": (script(COUNT, honours_stops=False), {"stop": " two"}),
            "guide_violation": (script("1"), regex),
            "backend_error": (script(COUNT, then="fail"), {}),
            "overloaded": (script([], then="fail", error="Exceeds maximum queue size"), {}),
            "invalid_request": (script(COUNT), {"grammar": {"type": "regex", "value": "("}}),
        }
        full = {"requests": [{"inputs": script(COUNT).prompt}] * 3}
        for stream in False, True:
            for ending, (played, fields) in endings.items():
                replies = await asyncio.gather(
                    *(gateway.generate(played, stream=stream, **fields) for _ in range(3))
                )
                assert list(map(ending_of, replies)) == [ending] * 3
                assert (await gateway.post("/generate", json=full)).status_code == 200, ending

            hanging = [script(" one", then="hang") for _ in range(3)]
            leaving = [
                asyncio.create_task(gateway.generate(each, stream=stream)) for each in hanging
            ]
            for each in hanging:
                await each.received()
            assert (await gateway.generate(script(COUNT))).status_code == 429
            for task, each in zip(leaving, hanging, strict=True):
                task.cancel()
                await each.ended()
            assert (await gateway.post("/generate", json=full)).status_code == 200


@pytest.mark.parametrize("data", [b"", b"POST /generate HTTP/1.1\r\nho", post({}, missing=5)])
async def test_a_client_that_never_finishes_its_request_is_dropped(triton, script, data):
    async with running_gateway(triton.address, client_timeout=1) as gateway:
        played = script(COUNT, gate_at=1)
        older_stream = gateway.follow(played)
        await older_stream.reaches(1)
        with await raw_client(gateway, data) as connection:
            closing_byte = asyncio.get_running_loop().sock_recv(connection, 1)
            assert await asyncio.wait_for(closing_byte, 60) == b""
        played.open_gate()
        assert (await older_stream)[-1]["generated_text"] == COUNT


@pytest.mark.parametrize(
    ("seconds", "backlog"), [(0.3, 10**9), (600, 10**6)], ids=["in time", "in memory"]
)
async def test_a_client_that_stops_reading_is_bounded(
    triton, script, monkeypatch, seconds, backlog
):
    monkeypatch.setattr("gateway.api.common.streamed_reply.BACKLOG_BYTES_PER_STREAM", backlog)
    played = script(ids(" word") * 200_000, burst=500, step_s=0.005, then="hang")
    async with running_gateway(
        triton.address, client_timeout=seconds, max_total_tokens=10**6, max_streams=1
    ) as gateway:
        with await raw_client(
            gateway, post({"inputs": played.prompt, "max_tokens": 300_000, "stream": True})
        ):
            assert await played.ended() == "stopped"

            async def has_room():
                return (await gateway.generate(script(COUNT))).is_success

            await eventually(has_room)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_pipelines_and_leaves_stops_its_generation(
    gateway, script, caplog, stream
):
    played = script(COUNT, then="hang")
    calls = post({"inputs": played.prompt, "stream": stream}) + b"GET /live HTTP/1.1\r\n\r\n"
    with await raw_client(gateway, calls):
        await played.received()
    assert await played.ended() == "stopped"
    assert "Traceback" not in caplog.text


async def test_responses_that_the_gateway_has_not_read_wait_in_triton(triton, script):
    passed = Counter()

    async def pipe(reader, writer, way):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(2**16):
                passed[way] += len(data)
                writer.write(data)

    async def count_and_pass_on(reader, writer):
        answers, requests = await asyncio.open_connection(*triton.address.split(":"))
        await asyncio.gather(pipe(reader, requests, "up"), pipe(answers, writer, "down"))

    played = script(ids(" word") * 200_000, burst=2000, step_s=0.02)
    inputs = {"input_ids": played.prompt, "input_lengths": 2, "request_output_len": 300_000}
    async with await asyncio.start_server(count_and_pass_on, "127.0.0.1") as proxy:
        address = address_of(proxy.sockets[0])
        async with open_channel(address, address, None) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            model = await stub.ModelConfig(service_pb2.ModelConfigRequest(name="tensorrt_llm"))
            request = Signature(model.config).request(inputs | {"streaming": True}, OUTPUTS)
            responses = stub.ModelStreamInfer(iter([request]))
            assert await played.ended() == "finished"
            await eventually(lambda: passed["down"] > 200_000)
            assert passed["down"] < 300_000
            assert sum([message.ByteSize() async for message in responses]) > 800_000


async def test_an_overloaded_worker_joins_a_streams_events_into_one_write(
    triton, script, monkeypatch
):
    for name, value in {"FULL_CORE": 0, "LOAD_WINDOW_S": 0, "OVERLOAD_WAIT_S": 0.5}.items():
        monkeypatch.setattr(call_batcher, name, value)
    played = script(" word" * 40 + " END more", step_s=0.02)
    body = json.dumps({"inputs": played.prompt, "stop": [" END"], "stream": True})
    head = f"POST /generate HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n"
    async with running_gateway(triton.address) as gateway:
        reader, writer = await asyncio.open_connection(gateway.base_url.host, gateway.base_url.port)
        with closing(writer):
            writer.write((head + body).encode())
            chunks = re.findall(rb"\r\n(data: .*?)\r\n", await reader.read(), re.DOTALL)
    events = [json.loads(event[6:]) for event in b"".join(chunks).split(b"\n\n")[:-1]]
    assert "".join(event["token"]["text"] for event in events) == " word" * 40
    assert len(chunks) < len(events) / 2
