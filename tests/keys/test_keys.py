"""Named keys: what each one sees, its own limits, and its usage."""

import asyncio
import hashlib
import time

import pytest

from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.server.served import Served
from tests.chat.families import TOOLS
from tests.support.agents import ASK, agent_gateway
from tests.support.gateway import running_gateway
from tests.support.teams import as_team, config_text, key, serving_file, teams_of
from tests.support.tokenizers import folder, ids
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

COUNT = " one two three"
CHAT = {"messages": [{"role": "user", "content": "Hey"}], "max_tokens": 1}


async def test_any_of_a_keys_secrets_opens_it_and_a_digest_is_no_secret(triton):
    digest = hashlib.sha256("hashed-é".encode()).hexdigest()
    team = {"name": "team", "key": ["old", "new"], "key_sha256": digest.upper()}
    async with running_gateway(triton.address, keys=[team], api_key="flag") as gateway:
        for secret in "old", "new", "hashed-é", "flag", digest, "team", "":
            reply = await gateway.get("/info", headers={"x-api-key": secret.encode()})
            assert reply.is_success == (secret not in (digest, "team", "")), secret


@pytest.mark.parametrize(
    ("keys", "sentence"),
    [
        ([key("a"), key("a", key="other")], "Two keys are named 'a'"),
        ([key("a"), key("b", key="a-secret")], "'a' and 'b' have the same secret"),
        ([key("a", models="lama")], "lists the model 'lama', but the served names are 'llama'"),
        ([key("a", reserved_streams=1024), key("b")], "leave each key at least one stream"),
    ],
)
def test_keys_that_contradict_the_rest_are_refused(keys, sentence):
    settings = Settings(tokenizer=str(folder("smollm2")), model="m", served_name="llama", keys=keys)
    with pytest.raises(SetupError, match=sentence) as raised:
        Served.load([settings])
    assert "a-secret" not in str(raised.value)


async def test_a_key_sees_only_its_own_models_on_every_route(triton, tmp_path):
    (file := tmp_path / "gateway.toml").write_text(
        config_text(
            triton,
            models=["served_name = 'hidden'", "served_name = ['own', 'alias']"],
            keys=["name = 'team'\nkey = 'team-secret'\nmodels = 'alias'"],
        )
    )
    async with serving_file(file) as (_, gateway), as_team(gateway, "team") as team:
        assert [m["id"] for m in (await team.get("/v1/models")).json()["data"]] == ["own", "alias"]
        assert [m["name"] for m in (await team.get("/info")).json()["models"]] == ["own"]
        assert (await team.post("/v1/chat/completions", json=CHAT)).json()["model"] == "own"
        for model, status in ("own", 200), ("hidden", 404):
            named, text = {"model": model}, {"inputs": "Hey", "max_tokens": 1}
            bodies = {
                "/generate": {"requests": [text, text | named]},
                "/tokenize": {"inputs": "Hey"} | named,
                "/detokenize": {"tokens": [5]} | named,
                "/v1/completions": {"prompt": "Hey"} | named,
                "/v1/chat/completions": CHAT | named,
                "/v1/messages": CHAT | named,
                "/v1/messages/count_tokens": CHAT | named,
                "/v1/responses": {"input": "Hey"} | named,
                f"/v2/models/{model}/generate": {"text_input": "Hey", "max_tokens": 1},
            }
            replies = [await team.post(path, json=body) for path, body in bodies.items()]
            paths = [f"/v1/models/{model}", f"/v2/models/{model}", f"/v2/models/{model}/config"]
            replies += [await team.get(path) for path in paths]
            assert [reply.status_code for reply in replies] == [status] * len(replies)
        assert "hidden" not in (await team.get("/v1/models/absent")).text


async def test_a_key_at_its_max_streams_holds_up_no_other(triton, script):
    async with teams_of(triton, key("a", max_streams=2), key("b"), max_queue=9) as (a, b):
        streams = [a.follow(script(" one", then="hang")) for _ in range(2)]
        for stream in streams:
            await stream.reaches(1)
        refused = await a.generate(script(COUNT))
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["code"] == "rate_limited"
        assert "max_streams of 2" in refused.text
        assert (await b.generate(script(COUNT))).is_success
        for stream in streams:
            stream.task.cancel()

        async def too_many_is_no_longer_a_429():
            reply = await a.post("/v1/completions", json={"prompt": "Hey", "n": 3})
            return reply.status_code == 400

        await eventually(too_many_is_no_longer_a_429)
        assert (await a.generate(script(COUNT))).is_success


async def test_requests_per_minute_holds_on_every_api_until_the_minute_is_over(
    triton, script, monkeypatch
):
    async with teams_of(triton, key("a", requests_per_minute=3), key("b")) as (a, b):
        replies = await asyncio.gather(*(a.generate(script(COUNT)) for _ in range(8)))
        assert sorted(reply.status_code for reply in replies) == [200] * 3 + [429] * 5
        counting = "/v1/messages/count_tokens", "/v1/responses/input_tokens"
        assert (await a.post("/tokenize", json=CHAT)).status_code == 429
        for route in "/v1/chat/completions", "/v1/messages", "/v1/responses", *counting:
            refused = await a.post(route, json=CHAT)
            assert refused.json()["error"]["type"] == "rate_limit_error"
            assert "requests_per_minute of 3" in refused.text
        assert (await b.generate(script(COUNT))).is_success
        wait_s, now = int(refused.headers["retry-after"]), time.time
        assert 1 < wait_s <= 60
        monkeypatch.setattr(time, "time", lambda: now() + wait_s)
        assert (await a.generate(script(COUNT))).is_success


async def test_replies_have_openais_rate_limit_headers(triton, script):
    limited = key("a", requests_per_minute=5, tokens_per_minute=8)
    async with teams_of(triton, limited, key("b")) as (a, b):
        replies = [await a.generate(script(COUNT), stream=n == 1) for n in range(4)]
        assert not any("ratelimit" in name for name in (await b.generate(script(COUNT))).headers)

    def header(name):
        return [reply.headers[f"x-ratelimit-{name}"] for reply in replies]

    assert [reply.status_code for reply in replies] == [200, 200, 429, 429]
    assert (header("limit-requests"), header("limit-tokens")) == (["5"] * 4, ["8"] * 4)
    assert header("remaining-tokens") == ["8", "3", "0", "0"]
    assert header("remaining-requests") == ["4", "3", "3", "3"]
    assert header("reset-tokens")[-1] == replies[-1].headers["retry-after"] + "s"


async def test_the_charge_is_the_usage(triton, script):
    keys = [key(name) for name in ("staged", "choices", "prewarm")]
    async with agent_gateway(triton, script, keys=keys) as gateway:
        gateway.headers["x-api-key"] = "staged-secret"
        chat = {"tools": TOOLS, "reasoning_effort": "none"}
        staged = {"messages": ASK, "guided_json": {"type": "object"}} | chat
        script(" word" * 150, prompt=await gateway.chat_ids(**staged), guided_tokens=ids("{}"))
        for name, route, body in [
            ("staged", "chat/completions", staged),
            ("choices", "completions", {"prompt": script(COUNT).prompt, "n": 3}),
            ("prewarm", "messages", CHAT | {"max_tokens": 0}),
        ]:
            gateway.headers["x-api-key"] = f"{name}-secret"
            reply = await gateway.post(f"/v1/{route}", json=body)
            assert reply.is_success, reply.text
            used = reply.json()["usage"]
            tokens_in = used.get("prompt_tokens") or used["input_tokens"]
            assert await usage(gateway, name) == [1, tokens_in, used.get("completion_tokens", 0)]


async def test_a_series_for_a_key_or_an_adapter_exists_once_it_is_used(triton):
    async with teams_of(triton, key("lazy"), model="vllm", lora=["used", "unused"]) as [team]:
        assert "lazy" not in (await team.get(team.metrics_url)).text
        await team.post("/generate", json={"inputs": "a", "model": "used"})
        text = (await team.get(team.metrics_url)).text
    assert ('key="lazy",model="used"' in text, '"unused"' in text) == (True, False)


async def test_tokens_are_charged_as_used_and_not_as_asked_for(triton, script):
    async with teams_of(triton, key("thrifty", tokens_per_minute=15)) as [team]:
        for _ in range(3):  # Each has two tokens in, and three out.
            assert (await team.generate(script(COUNT), max_tokens=5000)).is_success
        refused = await team.generate(script(COUNT))
        assert (refused.status_code, refused.json()["code"]) == (429, "rate_limited")
        assert "tokens_per_minute of 15" in refused.text
        assert await usage(team, "thrifty") == [3, 6, 9]


@pytest.mark.parametrize("output", [0, 5])
async def test_a_stream_that_its_client_left_is_charged(triton, script, output):
    name = f"leaver-{output}"
    async with teams_of(triton, key(name, tokens_per_minute=2 + output)) as [team]:
        stream = team.follow(played := script(" one" * output, then="hang"))
        await played.received()
        await stream.reaches(output)
        stream.task.cancel()
        await played.ended()
        assert await usage(team, name) == [1, 2, output]
        assert (await team.generate(script(COUNT))).status_code == 429


async def test_a_running_stream_is_charged_as_it_goes(triton, script):
    async with teams_of(triton, key("long", tokens_per_minute=30)) as [team]:
        stream = team.follow(script(" one" * 40, then="hang"))
        await stream.reaches(40)
        assert (await team.generate(script(COUNT))).status_code == 429
        stream.task.cancel()


async def test_a_request_that_the_backend_refused_costs_no_tokens(triton, script):
    async with teams_of(triton, key("unlucky")) as [team]:
        await team.generate(script([], then="fail", error="Exceeds maximum queue size"))
        assert await usage(team, "unlucky") == [1, 0, 0]


async def usage(client, name):
    counters = ("requests", "input_tokens", "output_tokens")
    return [await client.metric(f"key_{counter}_total", key=name) for counter in counters]
