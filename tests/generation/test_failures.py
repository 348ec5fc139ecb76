import asyncio
import json

import pytest

from gateway.api.openai.responder import OpenAiResponder
from gateway.api.tgi.responder import BatchItem
from gateway.cpu.server import running_triton
from gateway.generation.failover import Failover
from gateway.grammar.checker import GrammarChecker
from gateway.observability.telemetry import GenerationTelemetry
from gateway.stream import Stream
from tests.support.gateway import events_of, running_gateway, texts
from tests.support.tokenizers import ids
from tests.support.triton import eventually

COUNT = " one two three four five six"


@pytest.mark.parametrize("burst", [1, 4])
async def test_an_overrun_delivers_the_text_and_then_the_error(gateway, script, burst):
    played = script(COUNT, honours_stops=False, burst=burst, then="hang")
    *tokens, error = await gateway.events(played, stop=" two")
    assert texts(tokens) == [" one", ""]
    assert all(token["details"] is None for token in tokens)
    assert (error["code"], error["error_type"]) == ("stop_overrun", "generation")
    assert "' two'" in error["error"]
    assert str(ids(" three")[0]) in error["error"]
    assert await played.ended() == "stopped"

    reply = await gateway.generate(played, stop=" two")
    assert (reply.status_code, reply.headers["x-should-retry"]) == (502, "false")
    assert reply.json()["generated_text"] == " one"


async def test_an_overrun_can_be_truncated_instead(triton, script):
    async with running_gateway(triton.address, on_overrun="truncate") as gateway:
        *_, last = await gateway.events(script(COUNT, honours_stops=False), stop=" two")
    assert (last["generated_text"], last["details"]["finish_reason"]) == (" one", "stop_sequence")


@pytest.mark.slow
async def test_a_backend_that_is_silent_after_a_stop_is_stopped(gateway, script):
    played = script(" one two", honours_stops=False, then="hang")
    assert (await gateway.generate(played, stop=" two")).json()["generated_text"] == " one"
    assert await played.ended() == "stopped"


async def test_a_backend_that_fails_after_a_stop_is_an_error_and_the_stop_stays_out(
    gateway, script
):
    events = await gateway.events(script(" one two", honours_stops=False, then="fail"), stop=" two")
    assert ("".join(texts(events)), events[-1]["code"]) == (" one", "backend_error")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("message", "status", "code"),
    [
        ("error in forwardAsync function\n  at /opt/engine/run.cpp:7", 502, "backend_error"),
        ("Maximum queue size of 256 has been reached (/opt/engine/run.cpp:7)", 429, "overloaded"),
        ("Exceeds maximum queue size", 429, "overloaded"),
        ("Prompt length (9) exceeds maximum input length (8). /opt/engine", 422, "invalid_request"),
        ("/opt/engine: This model's maximum context length is 8 tokens.", 422, "invalid_request"),
        ("/opt/engine: 9 should not exceed max_num_tokens (8)", 422, "invalid_request"),
        ("Grammar error: Unimplemented keys, in /opt/engine", 422, "invalid_request"),
        ("/opt/engine: 'NoneType' object has no attribute 'lora_name'", 422, "invalid_request"),
        ("Request for unknown model: 'x' has no available versions", 503, "backend_unavailable"),
    ],
)
async def test_an_early_error_has_its_status_and_its_text_goes_to_the_log_alone(
    gateway, script, caplog, stream, message, status, code
):
    reply = await gateway.generate(script([], then="fail", error=message), stream=stream)
    assert (reply.status_code, reply.json()["code"]) == (status, code)
    assert ("retry-after" in reply.headers) == (code == "overloaded")
    assert "/opt/engine" not in reply.text
    assert repr(message)[1:-1] in caplog.text


async def test_a_late_error_is_the_last_event_after_the_held_text(gateway, script):
    events = await gateway.events(script(" one two", then="fail"), stop=" two three")
    assert texts(events) == [" one", "", " two"]
    assert events[-1]["code"] == "backend_error"


async def test_nonsense_from_the_backend_is_an_error(gateway, script):
    played = script([-7], then="hang")
    assert (await gateway.generate(played)).json()["code"] == "backend_error"
    assert await played.ended() == "stopped"


async def test_a_fault_of_the_gateways_own_still_ends_the_stream(gateway, script, monkeypatch):
    monkeypatch.setattr(Stream, "feed", None)
    played = script(" one", then="hang")
    reply = await gateway.generate(played)
    assert (reply.status_code, reply.json()["code"]) == (500, "internal_error")
    assert await played.ended() == "stopped"


async def test_a_fault_in_showing_a_token_ends_that_stream_alone(gateway, script, monkeypatch):
    monkeypatch.setattr(OpenAiResponder, "events", None)
    doomed = script(COUNT, then="hang")
    failed, other = await asyncio.gather(
        gateway.post("/v1/completions", json={"prompt": doomed.prompt, "stream": True}),
        gateway.events(script(COUNT)),
    )
    assert (failed.status_code, "".join(texts(other))) == (500, COUNT)
    assert await doomed.ended() == "stopped"


@pytest.mark.parametrize("breaks_at", [" two", ""], ids=["in mid-stream", "at the ending"])
async def test_a_bug_after_the_headers_is_that_streams_last_event(
    gateway, script, monkeypatch, breaks_at
):
    render = BatchItem.event

    def faulty(item, token, ending):
        if item._position == 0 and token.text == breaks_at:
            raise ZeroDivisionError
        return render(item, token, ending)

    monkeypatch.setattr(BatchItem, "event", faulty)
    doomed = script(" one two", gate_at=1)
    stream = gateway.follow(doomed, requests=[{}, {"inputs": script(COUNT).prompt}])
    await stream.reaches(8)
    doomed.open_gate()
    *_, last = events = await stream
    assert (last["request"], last["code"]) == (0, "internal_error")
    assert "".join(texts(e for e in events if e["request"] == 1)) == COUNT


@pytest.mark.parametrize(
    ("broken", "behaviour", "fields"),
    [
        ((OpenAiResponder, "closing_events"), {}, {}),
        ((GrammarChecker, "output_error"), {}, {"guided_regex": ".*"}),
        ((Failover, "retry"), {"then": "fail"}, {}),
        ((Stream, "abort"), {"then": "fail"}, {}),
        ((GenerationTelemetry, "_times"), {}, {}),
    ],
)
async def test_a_bug_in_any_step_of_an_ending_gives_an_error_event(
    gateway, script, monkeypatch, broken, behaviour, fields
):
    monkeypatch.setattr(*broken, None)
    body = {"prompt": script(" one", **behaviour).prompt, "stream": True} | fields
    reply = await gateway.post("/v1/completions", json=body)
    first, *_, last = events_of(reply)
    assert (first["choices"][0]["text"], last["error"]["code"]) == (" one", "internal_error")
    assert "[DONE]" not in reply.text
    assert await gateway.metric("streams_in_flight") == 0


@pytest.mark.slow
async def test_only_silence_times_out(triton, script):
    async with running_gateway(triton.address, token_timeout=3) as gateway:
        steady, stalled = gateway.follow(script(" one" * 1000, step_s=0.1)), script([], then="hang")
        await steady.reaches(1)
        timed_out = await gateway.generate(stalled)
        assert (timed_out.status_code, timed_out.json()["code"]) == (504, "backend_timeout")
        assert await stalled.ended() == "stopped"
        await steady.reaches(len(steady.events) + 2)
        assert all("token" in event for event in steady.events)
        steady.task.cancel()


async def test_past_max_streams_a_call_is_refused_until_a_slot_is_free(triton, script):
    async with running_gateway(triton.address, max_streams=2) as gateway:
        stalled, pair = (
            script([], then="hang"),
            {"requests": [{"inputs": script(COUNT).prompt}] * 2},
        )
        holding = asyncio.create_task(gateway.generate(stalled))
        await stalled.received()
        reply = await gateway.post("/generate", json=pair)
        assert (reply.status_code, reply.json()["code"]) == (429, "overloaded")
        holding.cancel()
        await stalled.ended()
        for _ in range(2):
            assert (await gateway.post("/generate", json=pair)).status_code == 200


async def test_the_gateway_starts_before_triton_and_outlives_its_death(own_repository):
    with running_triton(own_repository.models) as triton:
        address, port = triton.address, int(triton.address.rpartition(":")[2])
    played = own_repository.script(" one two", then="hang")
    async with running_gateway(address) as gateway:
        for reply in await gateway.get("/health"), await gateway.generate(played, stream=True):
            assert (reply.status_code, reply.json()["code"]) == (503, "backend_unavailable")
            assert str(port) not in reply.text
        assert (await gateway.get("/live")).status_code == 200

        with running_triton(own_repository.models, port=port) as triton:
            await eventually(gateway.is_healthy)
            body, events = {"inputs": played.prompt}, []
            async with gateway.stream("POST", "/generate_stream", json=body) as reply:
                async for line in reply.aiter_lines():
                    events += [json.loads(line[6:])] if line else []
                    if len(events) == 2:
                        triton.process.kill()
            assert texts(events) == [" one", " two"]
            assert [event.get("code") for event in events] == [None, None, "backend_unavailable"]
            assert str(port) not in events[-1]["error"]

        await eventually(gateway.is_unhealthy)
        own_repository.add("tensorrt_llm", "v0.9.0")  # It comes back with other tensors.
        with running_triton(own_repository.models, port=port):
            await eventually(gateway.is_healthy)
            await gateway.generate(played, max_tokens=1, do_sample=True, seed=3)
            assert (await played.received())["random_seed"] == [3]
