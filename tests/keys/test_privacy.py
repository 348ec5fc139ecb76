"""What one team's key, or no key at all, can learn of the other teams and of the set-up."""

import json

import pytest

from tests.support.adapters import matrices, write_adapter
from tests.support.gateway import Client, command, running_gateway
from tests.support.teams import as_team, free_port, key, teams_of
from tests.support.tokenizers import folder

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]


async def test_only_an_api_key_opens_the_metrics(triton):
    keys = [key("team"), key("other")]
    async with running_gateway(triton.address, keys=keys, api_key="operator") as gateway:
        await gateway.post("/generate", json={"inputs": "a"}, headers={"x-api-key": "other-secret"})
        replies = [
            await gateway.get("/metrics", headers={"x-api-key": secret})
            for secret in ("", "team-secret", "operator")
        ]
    assert [reply.status_code for reply in replies] == [401, 401, 200]
    assert ['key="other"' in reply.text for reply in replies] == [False, False, True]
    async with teams_of(triton, key("api-key")) as [namesake]:
        assert (await namesake.get("/metrics")).status_code == 401


@pytest.mark.parametrize("workers", [1, 2])
async def test_the_metrics_port_serves_the_metrics_with_no_key_and_nothing_else(triton, workers):
    flags = ["--triton", triton.address, "--tokenizer", folder("smollm2"), "--api-key", "k"]
    flags += ["--port", 0, "--metrics-port", port := free_port(), "--workers", workers]
    with command("serve", *flags) as served:
        async with Client(await served.url()) as main, Client(f"http://127.0.0.1:{port}") as own:
            assert "gateway_replica_ready" in (await own.get("/metrics")).text
            assert (await own.get("/info", headers={"x-api-key": "k"})).status_code == 404
            host = {"host": f"127.0.0.1:{port}"}
            assert (await main.get("/metrics", headers=host)).status_code == 401
        with command("serve", *flags) as second:
            await second.says("choose another --host or --metrics-port")


@pytest.mark.parametrize("path", ["/health?model={}", "/v2/models/{}/ready"])
async def test_readiness_tells_only_a_key_which_of_its_names_are_served(triton, tmp_path, path):
    lora = {"sql": str(write_adapter(tmp_path, matrices()))}
    keys = [key("team", models=["sql"])]
    async with (
        running_gateway(triton.address, keys=keys, served_name="base", lora=lora) as gateway,
        as_team(gateway, "team") as team,
    ):
        for client, statuses in (gateway, [401, 401, 401]), (team, [200, 404, 404]):
            replies = [await client.get(path.format(name)) for name in ("sql", "base", "typo")]
            assert [reply.status_code for reply in replies] == statuses
        assert await gateway.is_healthy()


@pytest.mark.parametrize("model", ["tensorrt_llm", "typo"])
async def test_a_named_key_sees_no_other_model_and_no_path(triton, tmp_path, model):
    settings = {"served_name": "hidden-base", "model": model, "api_key": "operator"}
    settings["lora"] = {"sql": str(write_adapter(tmp_path, matrices()))}
    async with teams_of(triton, key("team", models=["sql"]), **settings) as [team]:

        async def everything(**headers):
            paths = ["/info", "/v1/models", "/health?model=sql", "/v2/models/sql/ready"]
            replies = [await team.get(path, headers=headers) for path in paths]
            replies.append(await team.post("/generate", json={"inputs": "Go"}, headers=headers))
            return "".join(reply.text for reply in replies)

        seen, all_of_it = await everything(), await everything(authorization="Bearer operator")
    secrets = ["hidden-base", "tensorrt_llm", str(folder("smollm2"))]
    assert [(text in seen, text in all_of_it) for text in secrets] == [(False, True)] * 3


async def test_the_config_of_an_ensemble_does_not_name_its_steps(triton):
    async with running_gateway(triton.address, model="ensemble") as gateway:
        config = await gateway.get("/v2/models/ensemble/config")
    assert (config.json()["platform"], "bls" in config.text) == ("ensemble", False)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("others", "is_shown"), [([], True), ([key("other")], False)])
async def test_cache_hits_are_shown_only_to_a_key_that_is_alone(
    triton, script, tmp_path, stream, others, is_shown
):
    build = {"max_seq_len": 99, "plugin_config": {"tokens_per_block": 7}}
    (tmp_path / "config.json").write_text(json.dumps({"build_config": build}))
    async with teams_of(triton, key("team"), *others, engine_config=tmp_path) as [team, *_]:
        script(" Hi", prompt=await team.chat_ids(HELLO), reused_blocks=3)
        bodies = {
            "/v1/chat/completions": {"messages": HELLO, "stream_options": {"include_usage": True}},
            "/v1/responses": {"input": HELLO},
            "/v1/messages": {"messages": HELLO},
        }
        for route, body in bodies.items():
            reply = await team.post(route, json=body | {"stream": stream})
            assert (reply.is_success, '_tokens":21' in reply.text) == (True, is_shown), route
