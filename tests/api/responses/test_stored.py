"""Stored responses. Each scripted reply is filed under the whole conversation that it continues."""

import asyncio
import signal
import stat
from contextlib import AsyncExitStack

import agents
import openai
import pytest
from redis.asyncio import Redis

from tests.chat.families import TOOLS
from tests.support.agents import ASK, RESPONSES_TOOLS, THINKS_AND_CALLS, agent_gateway
from tests.support.gateway import running_gateway, workers_of
from tests.support.teams import (
    as_team,
    config_text,
    free_port,
    key,
    on_worker,
    running_redis,
    serving_file,
)
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

ROUTE = "/v1/responses"


def turns(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]


async def says(gateway, script, *texts):
    """File the last text as the reply to the others."""
    script(texts[-1], prompt=await gateway.chat_ids(turns(*texts[:-1])))


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_conversation_goes_on_by_id_also_once_its_start_is_deleted(
    gateway, script, streamed
):
    responses, said, ids = gateway.sdk.responses, [], [openai.omit]
    for question, answer in [("One?", "Yes"), ("Two?", "No"), ("Three?", "Maybe")]:
        await says(gateway, script, *(said := [*said, question, answer]))
        fields = {
            "model": gateway.model.names[0],
            "input": question,
            "previous_response_id": ids[-1],
        }
        if streamed:
            async with responses.stream(**fields) as stream:
                response = await stream.get_final_response()
        else:
            response = await responses.create(**fields)
        fetched = await responses.retrieve(response.id)
        assert (response.output_text, fetched.output_text, response.store) == (answer, answer, True)
        assert (fetched.usage, fetched.previous_response_id) == (response.usage, ids[-1] or None)
        if ids[-1]:
            await responses.delete(ids[-1])
        ids.append(response.id)
    with pytest.raises(openai.NotFoundError, match="was deleted"):
        await responses.retrieve(ids[1])


async def test_calls_carry_over_but_not_instructions_and_errors_name_the_new_input(triton, script):
    async with agent_gateway(triton, script) as gateway:

        async def counted(**body):
            reply = await gateway.post(f"{ROUTE}/input_tokens", json=tools | body)
            return reply.json().get("input_tokens") or reply.json()["error"]["message"]

        tools, rule = {"tools": RESPONSES_TOOLS}, [{"role": "system", "content": "Be brief."}]
        await gateway.says(THINKS_AND_CALLS, rule + ASK, {"tools": TOOLS})
        body = tools | {"input": ASK, "instructions": "Be brief."}
        first = (await gateway.post(ROUTE, json=body)).json()
        results = [
            {"type": "function_call_output", "call_id": item["call_id"], "output": "Fine"}
            for item in first["output"][2:]
        ]
        assert len(results) == 2
        whole = await counted(input=ASK + first["output"] + results)
        assert await counted(input=results, previous_response_id=first["id"]) == whole
        assert "input[1]" in await counted(input=[*ASK, 5], previous_response_id=first["id"])


async def test_a_response_is_only_for_its_own_key_and_only_if_it_is_stored(triton):
    async with (
        running_gateway(triton.address, keys=[key("a"), key("b")]) as gateway,
        as_team(gateway, "a") as own,
        as_team(gateway, "b") as other,
    ):

        async def statuses(team, response):
            path, body = f"{ROUTE}/{response['id']}", {"previous_response_id": response["id"]}
            replies = await team.get(path), await team.post(ROUTE, json=body | {"input": "b"})
            return [reply.status_code for reply in (*replies, await team.delete(path))]

        stored = (await own.post(ROUTE, json={"input": "a"})).json()
        unstored = (await own.post(ROUTE, json={"input": "a", "store": False})).json()
        assert await statuses(gateway, stored) == [401] * 3
        assert await statuses(other, stored) == await statuses(own, unstored) == [404, 400, 404]
        assert (await statuses(own, stored), unstored["store"]) == ([200] * 3, False)


@pytest.mark.parametrize(
    ("settings", "is_stored"),
    [({"response_store": "off"}, False), ({"response_store_mib": 1}, False), ({}, True)],
)
async def test_a_response_says_truly_whether_it_was_stored(triton, settings, is_stored):
    async with running_gateway(triton.address, **settings) as gateway:
        body = {"input": "a", "metadata": {"note": "x" * 2**20}}
        response = (await gateway.post(ROUTE, json=body)).json()
        fetched = await gateway.get(f"{ROUTE}/{response['id']}")
    assert response["store"] == fetched.is_success == is_stored


async def test_a_running_request_is_not_stored_once_storing_is_turned_off(triton, script):
    async with running_gateway(triton.address) as gateway:
        played = script("Yes", prompt=await gateway.chat_ids(turns("Still on?")), gate_at=0)
        running = asyncio.create_task(gateway.post(ROUTE, json={"input": "Still on?"}))
        await played.received()
        context = gateway.context
        off = context.settings.model_copy(update={"response_store": "off"})
        context.configure(off, context.all_models, context.keyring)
        played.open_gate()
        response = (await running).json()
    assert (response["status"], response["store"]) == ("completed", False)


async def test_stored_items_count_toward_the_limit_of_a_body(gateway):
    item = {"role": "user", "content": "a", "ignored": "x" * 9 * 2**20}
    first = (await gateway.post(ROUTE, json={"input": [item]})).json()
    reply = await gateway.post(ROUTE, json={"input": [item], "previous_response_id": first["id"]})
    assert (reply.status_code, "stored items" in reply.text) == (413, True)


async def test_two_gateways_share_responses_only_through_the_redis_for_them(triton):
    port = free_port()
    urls = {"limits_store": f"redis://127.0.0.1:{port}/0"}
    keys, headers = [key("a", requests_per_minute=99)], {"x-api-key": "a-secret"}
    async with running_redis(port) as server, AsyncExitStack() as stack:

        async def gateway_with(**settings):
            starting = running_gateway(triton.address, keys=keys, **urls | settings)
            (gateway := await stack.enter_async_context(starting)).headers.update(headers)
            return gateway

        redis = await stack.enter_async_context(Redis.from_url(urls["limits_store"]))
        await (await gateway_with()).post(ROUTE, json={"input": "a"})
        assert [name for name in await redis.keys() if b"count" not in name] == []
        here, there = [await gateway_with(response_store=urls["limits_store"]) for _ in range(2)]
        first = (await here.post(ROUTE, json={"input": "a"})).json()
        assert (await there.get(f"{ROUTE}/{first['id']}")).json() == first
        [name] = await redis.keys(f"*{first['id']}")
        value = await redis.hget(name, "response")
        await redis.hset(name, "response", value.replace(b"format 1", b"format 9"))
        assert (await there.get(f"{ROUTE}/{first['id']}")).status_code == 404
        server.kill()
        assert (await here.post(ROUTE, json={"input": "a"})).json()["store"] is False
        assert (await there.get(f"{ROUTE}/{first['id']}")).status_code == 503


async def test_the_agents_sdk_talks_to_two_workers_and_nothing_is_left_on_disk(
    triton, script, tmp_path, monkeypatch
):
    (file := tmp_path / "gateway.toml").write_text(config_text(triton, "served_name = 'm'"))
    (scratch := tmp_path / "t").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    async with serving_file(file, "--workers", 2) as (served, gateway):
        client = gateway.sdk.with_options(default_headers={"connection": "close"})
        agent = agents.Agent("a", model=agents.OpenAIResponsesModel("m", client))
        config, said, last_id = agents.RunConfig(tracing_disabled=True), [], None
        workers = await eventually(lambda: len(w := workers_of(served)) == 2 and w)
        for worker, turn in zip(workers, [("A secret?", "Yes"), ("Sure?", "Quite")], strict=True):
            await says(gateway, script, *(said := [*said, *turn]))
            async with on_worker(served, worker):
                result = await agents.Runner.run(
                    agent, turn[0], previous_response_id=last_id, run_config=config
                )
            assert result.final_output == turn[1]
            last_id = result.last_response_id
        [private] = scratch.iterdir()
        assert stat.S_IMODE(private.stat().st_mode) == 0o700
        files = [path for path in private.rglob("*") if path.is_file()]
        assert not any(b"A secret?" in path.read_bytes() for path in files)
        served.process.send_signal(signal.SIGTERM)
        await served.status()
    assert list(scratch.iterdir()) == []
