"""Each conversation goes to the replica that has its KV cache."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest

from gateway.cpu.server import running_triton
from gateway.model import routing_keys
from gateway.triton.routing import replica_for
from tests.support.agents import ASK, agent_gateway
from tests.support.gateway import running_gateway
from tests.support.triton import eventually

KEYS = [routing_keys.of_text(str(number)) for number in range(2000)]
SYSTEM = {"role": "system", "content": "Be kind. " * 100}


def fleet(*in_flight):
    return [
        SimpleNamespace(address=f"10.0.0.{n}:8001", in_flight=k) for n, k in enumerate(in_flight)
    ]


def homes(replicas):
    return [replica_for(key, replicas).address for key in KEYS]


def test_keys_spread_evenly_whatever_the_order_of_the_replicas():
    assert homes(fleet(0, 0, 0, 0)) == homes(fleet(0, 0, 0, 0)[::-1])
    assert max(Counter(homes(fleet(0, 0, 0, 0))).values()) < 1.1 * len(KEYS) / 4


def test_a_replica_that_joins_a_busy_fleet_takes_only_its_own_share():
    before, after = homes(fleet(90, 90, 90, 90)), homes(fleet(90, 90, 90, 90, 0))
    moved = [new for old, new in zip(before, after, strict=True) if old != new]
    assert set(moved) == {"10.0.0.4:8001"}
    assert len(moved) < 1.1 * len(KEYS) / 5


def test_only_a_much_busier_replica_is_passed_over():
    idle = homes(fleet(0, 0, 0))
    assert homes(fleet(8, 0, 0)) == homes(fleet(140, 100, 100)) == idle
    assert homes(fleet(200, 100, 100)) == homes(fleet(0, 0, 0)[1:])


def test_one_hot_key_spreads_under_load():
    replicas = fleet(0, 0, 0, 0)
    for _ in range(400):
        replica_for(KEYS[0], replicas).in_flight += 1
    assert max(replica.in_flight for replica in replicas) < 150


def test_a_templated_prompt_is_known_by_its_first_two_turns():
    def key(*turns):
        return routing_keys.of_prompt(tuple(i for turn in turns for i in (*turn, 2)), [0, 2])

    system = [7] * 500
    assert key(system, [8]) == key(system, [8], [9], [10]) != key(system, [9])
    assert key([7] * 10, [8]) is None


@pytest.mark.parametrize("model", ["tensorrt_llm", "vllm"])
async def test_gateways_that_share_nothing_keep_each_chat_on_one_replica(
    own_repository, caplog, model
):
    own_repository.add("vllm", "vllm")
    caplog.set_level("INFO", "gateway.requests")

    async def replica_of(gateway, route="/v1/chat/completions", **body):
        assert (await gateway.post(route, json=body | {"max_tokens": 1})).is_success
        return caplog.records[-1].fields["replica"]

    def chat(number, turns):
        later = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "More"}]
        return [SYSTEM, {"role": "user", "content": f"Chat {number}"}, *later * turns]

    with running_triton(own_repository.models) as a, running_triton(own_repository.models) as b:
        addresses = [a.address, b.address]
        async with (
            running_gateway(addresses, model=model) as one,
            running_gateway(addresses[::-1], model=model) as two,
            running_gateway(addresses, model=model, routing="least-busy") as plain,
        ):
            for gateway in one, two, plain:
                await eventually(lambda gateway=gateway: len(gateway.model.fleet.usable) == 2)
            firsts = [await replica_of(one, messages=chat(n, 0)) for n in range(24)]
            assert set(firsts) == set(addresses)
            assert [await replica_of(two, messages=chat(n, 1)) for n in range(24)] == firsts
            assert [
                await replica_of(one, "/v1/responses", input=chat(n, 2)) for n in range(24)
            ] == firsts

            keyed = {
                await replica_of(one, messages=chat(n, 0), prompt_cache_key="a") for n in range(9)
            }
            assert keyed == {await replica_of(two, "/generate", inputs="Hi", prompt_cache_key="a")}
            assert {await replica_of(plain, messages=chat(0, 0)) for _ in range(9)} == set(
                addresses
            )


@pytest.mark.slow
async def test_cached_tokens_are_reported_if_the_block_size_is_known(triton, script, tmp_path):
    build = {"max_seq_len": 999, "plugin_config": {"tokens_per_block": 4}}
    (tmp_path / "config.json").write_text(json.dumps({"build_config": build}))
    async with agent_gateway(triton, script, engine_config=tmp_path) as gateway:

        async def usage(route, **body):
            return (await gateway.post(f"/v1/{route}", json=body)).json()["usage"]

        prompt_tokens, before = (
            len(await gateway.chat_ids(ASK)),
            await gateway.metric("cached_tokens_total"),
        )
        await gateway.says("Fine", reused_blocks=2)
        chat = await usage("chat/completions", messages=ASK)
        assert chat["prompt_tokens_details"] == {"cached_tokens": 8}
        assert (await usage("responses", input=ASK))["input_tokens_details"]["cached_tokens"] == 8
        messages = await usage("messages", messages=ASK)
        assert (messages["cache_read_input_tokens"], messages["input_tokens"]) == (
            8,
            prompt_tokens - 8,
        )
        assert await gateway.metric("cached_tokens_total") == before + 24
        await gateway.says("Fine", reused_blocks=99)
        chat = await usage("chat/completions", messages=ASK)
        assert chat["prompt_tokens_details"] == {"cached_tokens": prompt_tokens - 1}


async def test_with_no_block_size_the_engine_is_not_asked(gateway, script):
    played = script(" one", prompt="Uncounted")
    reply = await gateway.post("/v1/completions", json={"prompt": "Uncounted"})
    assert "prompt_tokens_details" not in reply.json()["usage"]
    assert "return_perf_metrics" not in await played.received()
