import asyncio
import json
import os
import re
from datetime import datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.observability.metrics import SECONDS, BulkHistogram
from gateway.observability.telemetry import PHASES
from tests.support.gateway import Client, command, running_gateway
from tests.support.tokenizers import folder
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

COUNT = " one two three"
TRACE = "0af7651916cd43dd8448eb211c80319c"


def serve(triton, *flags, **variables):
    common = [
        "--triton",
        triton.address,
        "--tokenizer",
        folder("smollm2"),
        "--served-name",
        "m",
        "--port",
        0,
    ]
    return command("serve", *common, *flags, env=os.environ | variables)


async def samples(client):
    families = text_string_to_metric_families((await client.get("/metrics")).text)
    return [sample for family in families for sample in family.samples]


@pytest.mark.parametrize("workers", [1, 2])
async def test_metrics_add_up_across_workers_and_feed_the_dashboard(triton, script, workers):
    with serve(triton, "--workers", workers, "--api-key", "k") as served:
        async with Client(await served.url()) as client:
            client.headers["x-api-key"] = "k"
            client.headers["connection"] = "close"  # So that each call may reach another worker.
            hanging = script([], then="hang")
            running = asyncio.create_task(client.generate(hanging))
            await hanging.received()
            await asyncio.gather(
                *(client.generate(script(COUNT), stop=" one three") for _ in range(20))
            )
            await client.generate(script(COUNT, honours_stops=False), stop=" one")
            await client.generate(script("1"), grammar={"type": "regex", "value": "a"})
            await client.post("/v2/models/a client's text/generate", json={})
            scraped = await samples(client)
            running.cancel()
    values = {
        (s.name.removeprefix("gateway_"), *sorted(s.labels.values())): s.value for s in scraped
    }
    assert (
        values.items()
        >= {
            ("requests_total", "/generate", "eos_token"): 20,
            ("requests_total", "/generate", "stop_overrun"): 1,
            ("requests_total", "/v2/models/{name}/generate", "unknown_model"): 1,
            ("streams_in_flight", "m"): 1,
            ("input_tokens_total", "m"): 46,
            ("output_tokens_total", "m"): 62,
            ("key_requests_total", "api-key", "m"): 23,
            ("key_input_tokens_total", "api-key", "m"): 44,
            ("key_output_tokens_total", "api-key", "m"): 62,
            ("queued_requests", "m"): 0,
            ("held_tokens_total", "m"): 21,
            ("time_to_first_token_seconds_count", "m"): 22,
            ("time_between_tokens_seconds_count", "m"): 62,
            ("stop_overruns_total", "m"): 1,
            ("guide_violations_total", "m"): 1,
            ("resumes_total", "m"): 0,
            ("replica_ready", triton.address, "m"): 1,
        }.items()
    )


def test_observing_in_bulk_is_observing_each():
    amounts = [0, 0.004, 0.005, 0.0051, 0.25, 0.25, 60, 61]
    each, bulk = (BulkHistogram("h", "", buckets=SECONDS, registry=None) for _ in range(2))
    for amount in amounts:
        each.observe(amount)
    bulk.observe_all(amounts)
    assert bulk.collect() == each.collect()


async def test_a_running_stream_is_counted_as_it_goes(triton, script):
    async with running_gateway(triton.address, served_name="running") as gateway:
        running = asyncio.create_task(gateway.generate(script(" one" * 40, then="hang")))

        async def counted():
            values = {
                s.name: s.value for s in await samples(gateway) if s.labels == {"model": "running"}
            }
            return values["gateway_output_tokens_total"] and values

        values = await eventually(counted)
        running.cancel()
    assert values["gateway_output_tokens_total"] == 33
    assert values["gateway_time_between_tokens_seconds_count"] == 32


async def test_what_is_logged_about_a_response_has_its_own_requests_id(triton, script):
    with serve(triton, "--log-format", "json") as served:
        async with Client(await served.url()) as client:
            await asyncio.gather(
                *(
                    client.post(
                        "/generate",
                        json={"inputs": script(COUNT, then="fail", error=f"<r{n}>").prompt},
                        headers={"x-request-id": f"r{n}"},
                    )
                    for n in range(20)
                )
            )
    lines = [json.loads(line) for line in served.output().splitlines() if "<r" in line]
    assert len(lines) == 20
    assert all(f"<{line['request_id']}>" in line["message"] for line in lines)


async def test_a_request_leaves_one_line_without_its_prompt_or_output(triton, script):
    script(" hidden words\nEND", prompt="A secret")
    with serve(triton, "--log-format", "json") as served:
        async with Client(await served.url()) as client:
            body = {"inputs": "A secret", "stop": "\nEND"}
            await client.post("/generate", json=body, headers={"x-request-id": "mine"})
            await client.post("/v1/completions", json={"prompt": "A secret", "n": "A secret"})
    _, generated, refused = map(json.loads, served.output().splitlines())
    assert not re.search("secret|hidden", served.output())
    expected = {
        "request_id": "mine",
        "replica": triton.address,
        "ending": "stop_sequence",
        "matched_stop": "\nEND",
    }
    assert generated.items() >= (expected | {"input_tokens": 2, "output_tokens": 4}).items()
    assert (refused["route"], refused["ending"]) == ("/v1/completions", "invalid_request")


async def test_a_generation_has_a_span_in_its_callers_trace_which_triton_joins(triton, script):
    played = script(COUNT)
    with serve(triton, "--api-key", "a-secret", OTEL_TRACES_EXPORTER="console") as served:
        async with Client(await served.url()) as client:
            client.headers["x-api-key"] = "a-secret"
            client.headers["traceparent"] = f"00-{TRACE}-b7ad6b7169203331-01"
            await client.generate(played)
            messages = [{"role": "user", "content": "Fail"}]
            script([], prompt=await client.chat_ids(messages), then="fail", error="Broken")
            await client.post("/v1/chat/completions", json={"messages": messages})
        served.process.terminate()
        await served.status()
        printed = re.findall(r"^\{$.*?^\}$", served.output(), re.MULTILINE | re.DOTALL)
        spans = list(map(json.loads, printed))
    [span] = [span for span in spans if span["name"].startswith("text_completion ")]
    host, port = triton.address.split(":")
    conventional = {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.provider.name": "nvidia.triton",
        "gen_ai.request.model": span["name"].partition(" ")[2],
        "server.address": host,
        "server.port": int(port),
    }
    assert span["attributes"].items() >= conventional.items()
    [failed] = [
        span for span in spans if "error.type" in span["attributes"] and "chat " in span["name"]
    ]
    assert failed["attributes"]["error.type"] == "backend_error"
    assert span["attributes"]["gen_ai.usage.output_tokens"] == 3
    assert span["attributes"]["gateway.key"] == "api-key"
    assert "a-secret" not in served.output()
    start, end = (datetime.fromisoformat(span[f"{side}_time"]) for side in ("start", "end"))
    assert (end - start).total_seconds() >= sum(
        span["attributes"][f"gateway.{phase}_s"] - 0.001 for phase in PHASES
    )
    assert (
        json.loads(played.journal()[0]["parameters"])["traceparent"]
        == f"00-{TRACE}-{span['context']['span_id'][2:]}-01"
    )
