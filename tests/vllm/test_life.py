"""How `vllm_tokens` lives and dies in Triton, on real vLLM with a model of one layer."""

import asyncio
import json
import signal

import numpy as np
import psutil
import pytest

from gateway.triton import token_protocol
from gateway.triton.client import TritonClient
from gateway.triton.grpc_channels import open_channel
from tests.support.gateway import Client, LiveStream, command
from tests.support.real_vllm import gateway_of, one_layer_model, running_vllm, with_weights
from tests.support.sockets import connection_to, post
from tests.support.teams import as_team, key
from tests.support.triton import eventually

pytestmark = [pytest.mark.triton, pytest.mark.vllm, pytest.mark.slow]

ENDLESS = {"inputs": "Go", "ignore_eos": True, "max_tokens": 30_000, "stream": True}
BATCH_SIZE = 32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = one_layer_model(tmp_path_factory.mktemp("weights") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32768}))
    return folder


@pytest.fixture(scope="module")
def engine(model, tmp_path_factory):
    options = {"max_model_len": 32768, "max_num_seqs": BATCH_SIZE, "scheduling_policy": "priority"}
    with running_vllm(tmp_path_factory.mktemp("vllm"), model, **options) as triton:
        yield triton


async def load_becomes(engine, running, waiting=0):
    gauges = [f"vllm:num_requests_{state}" for state in ("running", "waiting")]
    await eventually(lambda: list(map(engine.metric, gauges)) == [running, waiting])


async def test_a_step_is_one_response_and_a_generation_one_request(engine, monkeypatch):
    sizes, read = [], token_protocol.reports_in
    async with gateway_of(engine) as gateway:
        before = engine.metric("nv_inference_request_success")
        monkeypatch.setattr(
            token_protocol, "reports_in", lambda data: sizes.append(len(read(data))) or read(data)
        )
        body = {"prompt": "Go", "n": 16, "max_tokens": 50, "ignore_eos": True, "temperature": 0}
        usage = (await gateway.post("/v1/completions", json=body)).json()["usage"]
        assert usage["completion_tokens"] == 800
        assert len(sizes) < 100
        assert max(sizes) == 16
        await eventually(lambda: engine.metric("nv_inference_request_success") == before + 16)


async def test_clients_that_leave_leave_nothing_running_and_cancel_no_rpc(engine):
    async with gateway_of(engine) as gateway:
        staying = LiveStream(gateway, ENDLESS)
        leaving = [LiveStream(gateway, ENDLESS) for _ in range(BATCH_SIZE + 7)]
        await load_becomes(engine, BATCH_SIZE, 8)
        assert 0 < engine.metric("vllm:kv_cache_usage_perc") < 1
        for stream in leaving:
            stream.task.cancel()
        await load_becomes(engine, 1)
        await staying.reaches(len(staying.events) + 2)
        assert all("token" in event for event in staying.events)
        staying.task.cancel()
        await load_becomes(engine, 0)
        await eventually(lambda: not gateway.model.fleet.replicas[0].in_flight)


async def test_a_client_that_does_not_read_delays_no_other(engine, monkeypatch):
    async with gateway_of(engine) as gateway, connection_to(gateway, post(ENDLESS)):
        await load_becomes(engine, 1)
        reply = await gateway.post("/generate", json=ENDLESS | {"max_tokens": 300, "stream": False})
        assert reply.json()["details"]["generated_tokens"] == 300
    await load_becomes(engine, 0)


async def test_a_keys_priority_goes_first_in_vllms_own_queue(engine):
    keys = [key("low"), key("high", priority=5)]
    async with (
        gateway_of(engine, keys=keys) as gateway,
        as_team(gateway, "low") as low,
        as_team(gateway, "high") as high,
    ):
        running = [LiveStream(low, ENDLESS) for _ in range(BATCH_SIZE)]
        await load_becomes(engine, BATCH_SIZE)
        earlier = LiveStream(low, ENDLESS)
        await load_becomes(engine, BATCH_SIZE, 1)
        later = LiveStream(high, ENDLESS)
        await load_becomes(engine, BATCH_SIZE, 2)
        running.pop().task.cancel()
        await later.reaches(1)
        assert not earlier.events
        for stream in (*running, earlier, later):
            stream.task.cancel()
        await load_becomes(engine, 0)


async def test_the_generations_of_a_worker_that_dies_are_aborted(engine):
    with command("serve", "--triton", engine.address, "--port", 0) as served:
        async with Client(await served.url()) as client:
            await eventually(client.is_healthy)
            streams = [LiveStream(client, ENDLESS) for _ in range(4)]
            await load_becomes(engine, 4)
            served.process.kill()
            await asyncio.gather(*streams, return_exceptions=True)
    await load_becomes(engine, 0)
    assert engine.process.poll() is None


@pytest.mark.parametrize(
    ("fields", "prompt", "code"),
    [
        ({}, [10**6], "invalid_request"),
        ({"end_ids": [10**6], "min_tokens": 1}, [5], "invalid_request"),
        ({"logit_bias": {-1: 5}}, [5], "invalid_request"),
        ({"sampling": {"temperature": -1}}, [5], "invalid_request"),
        ({"sampling": {"no_such_option": 1}}, [5], "internal_error"),
        ({"grammar": {"kind": "regex", "text": "("}}, [5], "invalid_request"),
        ({"min_tokens": 40_000, "max_tokens": 40_000}, [5], "prompt_too_long"),
        ({}, [5] * 32768, "prompt_too_long"),
        ({"adapter": "absent"}, [5], "unknown_adapter"),
        ({"operation": "embed"}, [5], "invalid_request"),
        ({"operation": "dance"}, [5], "invalid_request"),
        ({}, [], "invalid_request"),
    ],
)
async def test_a_bad_request_to_the_model_itself_gets_a_code_and_harms_nothing(
    engine, fields, prompt, code
):
    good = {"operation": "generate", "max_tokens": 2, "sampling": {"temperature": 0}}
    async with open_channel(engine.address, engine.address, None) as channel:
        endings = []
        for request, ids in (good | fields, prompt), (good, [5]):
            call = TritonClient(channel).infer(
                iter([[token_protocol.message("vllm_tokens", request, ids)]])
            )
            *_, last = [report async for data in call for report in token_protocol.reports_in(data)]
            endings.append(last.get("error", {}).get("code", last["finish"]))
    assert endings == [code, "length"]


async def test_triton_shuts_down_cleanly_beside_an_idle_gateway(engine):
    async with gateway_of(engine) as gateway:
        assert (await gateway.post("/generate", json=ENDLESS | {"max_tokens": 2})).is_success
        processes = psutil.Process(engine.process.pid).children(recursive=True)
        engine.process.send_signal(signal.SIGTERM)
        assert await asyncio.to_thread(engine.process.wait, 60) == 0
    assert "Exit timeout expired" not in engine.log()
    assert "Segfault" not in engine.log()
    assert [
        p for p in processes if p.is_running() and "VLLM" in p.name() and p.status() != "zombie"
    ] == []


async def test_an_embedding_model_embeds_and_its_dead_engine_stops_triton(tmp_path):
    weights = with_weights("sentence-transformers/all-MiniLM-L6-v2")
    with running_vllm(tmp_path, weights, runner="pooling", max_model_len=256) as triton:
        async with gateway_of(triton) as gateway:
            body = {"input": ["A cat sleeps.", "A kitten is asleep.", "Interest rates rose."]}
            data = (await gateway.post("/v1/embeddings", json=body)).json()["data"]
            cat, kitten, rates = np.array([each["embedding"] for each in data])
            assert (len(cat), cat @ kitten > cat @ rates + 0.2) == (384, True)
            shortened = await gateway.post("/v1/embeddings", json=body | {"dimensions": 8})
            assert (shortened.status_code, str(weights) in shortened.text) == (400, False)
            assert "only embeddings" in (await gateway.post("/generate", json={"inputs": "a"})).text

            children = psutil.Process(triton.process.pid).children(recursive=True)
            [core] = [process for process in children if "EngineCor" in process.name()]
            core.kill()
            await eventually(gateway.is_unhealthy, 15)
            await asyncio.to_thread(triton.process.wait, 60)
        assert "vLLM's engine has died" in triton.log()
