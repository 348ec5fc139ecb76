"""How an adapter is chosen on each route, and how each backend is told of it."""

import asyncio
import json
from itertools import count

import pytest

from gateway.cpu.server import running_triton
from gateway.errors import SetupError
from tests.support.adapters import matrices, write_adapter
from tests.support.gateway import running_gateway
from tests.support.teams import key, teams_of

pytestmark = pytest.mark.slow

COUNT = " one two three"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
SEEDS = count(1)  # Other tests send the adapter of seed 0.


@pytest.fixture
def lora(tmp_path):
    """An adapter that no Triton has seen."""
    return f"sql={write_adapter(tmp_path / 'sql', matrices(seed=next(SEEDS)))}"


def sent(played, name):
    return [entry["inputs"].get(name) for entry in played.journal() if "ended" not in entry]


async def test_every_route_takes_an_adapter_by_any_of_its_fields(triton, script):
    async with running_gateway(
        triton.address, model="vllm", served_name="m", lora="sql"
    ) as gateway:
        prompt = (await gateway.post("/tokenize", json=CHAT)).json()["prompt"]
        bodies = {
            "/generate": {"inputs": prompt},
            "/v1/completions": {"prompt": prompt},
            "/v1/chat/completions": CHAT,
            "/v1/messages": CHAT,
            "/v1/responses": {"input": "Hi"},
            "/v2/models/m/generate": {"text_input": prompt},
            "/playground/stream": {"inputs": prompt},
        }
        for route, body in bodies.items():
            for field in ("model", "lora_name", "adapter_id"):
                for name, status in ("sql", 200), ("sq1", 404):
                    played, fields = script(COUNT, prompt=prompt), {"model": "m"} | {field: name}
                    path = route.replace("/m/", f"/{fields['model']}/")
                    reply = await gateway.post(path, json=body | fields)
                    assert reply.status_code == status, (route, field, reply.text)
                    names = [
                        json.loads(p)["lora_name"] for [p] in sent(played, "sampling_parameters")
                    ]
                    assert names == ["sql"] * reply.is_success
                    assert '"model":"m"' not in reply.text
        cards = (await gateway.get("/v1/models")).json()["data"]
        assert [(card["id"], card["parent"]) for card in cards] == [("m", None), ("sql", "m")]
        by_path = await gateway.post("/v1/chat/completions", json=CHAT | {"lora_path": "/etc"})
        assert "lora_path is not supported" in by_path.text


async def test_a_key_reaches_only_the_adapters_that_it_lists(triton, script):
    keys = [key("base", models="m"), key("tuned", models="sql")]
    async with teams_of(triton, *keys, model="vllm", served_name="m", lora="sql") as (base, tuned):
        played = script(COUNT, prompt="Go")
        assert (await base.post("/generate", json={"inputs": "Go", "lora_name": "sql"})).is_error
        assert (await tuned.post("/generate", json={"inputs": "Go", "model": "vllm"})).is_error
        assert (await tuned.post("/generate", json={"inputs": "Go"})).is_success
        assert ['"sql"' in p for [p] in sent(played, "sampling_parameters")] == [True]


async def test_two_names_for_different_things_are_refused(triton):
    async with running_gateway(triton.address, model="vllm", lora="a,b") as gateway:
        reply = await gateway.post(
            "/generate", json={"inputs": "Go", "model": "a", "lora_name": "b"}
        )
    assert (reply.status_code, "different adapters" in reply.text) == (422, True)
    with pytest.raises(SetupError, match="Two models are named 'vllm'"):
        async with running_gateway(triton.address, model="vllm", lora="vllm"):
            pass


async def test_the_llm_api_gets_the_folder_of_the_settings(triton, script):
    played = script(COUNT, prompt="Go")
    async with running_gateway(triton.address, model="llmapi", lora="a=/on/triton,b") as gateway:
        assert (await gateway.post("/generate", json={"inputs": "Go", "model": "a"})).is_success
        without = await gateway.post("/generate", json={"inputs": "Go", "model": "b"})
    assert (sent(played, "lora_name"), sent(played, "lora_path")) == ([["a"]], [["/on/triton"]])
    assert "needs its folder" in without.text


async def test_a_folder_that_the_llm_api_cannot_find_is_the_adapters_fault(triton, script):
    error = "lora_path does not exist on the Triton server's filesystem: /there"
    played = script([], prompt="Go", then="fail", error=error)
    async with running_gateway(triton.address, model="llmapi", lora="sql=/there") as gateway:
        reply = await gateway.generate(played, inputs="Go", model="sql")
    assert ("cannot use this adapter" in reply.text, "/there" in reply.text) == (True, False)


async def test_an_adapter_that_a_backend_cannot_serve_is_refused_and_reported(triton, script):
    async with running_gateway(triton.address, lora="sql=/absent") as gateway:
        reply = await gateway.generate(played := script(COUNT), model="sql")
        _, adapter = (await gateway.get("/info")).json()["models"]
    assert (reply.status_code, played.journal()) == (422, [])
    assert "cannot find its --lora folder" in reply.text
    assert "cannot find its --lora folder" in adapter["warnings"][0]


@pytest.mark.parametrize("model", ["tensorrt_llm", "v0.9.0", "bls"])
async def test_weights_are_sent_once_however_many_wait(triton, script, lora, model):
    upload, played = script("a", prompt="Hi", step_s=0.05), script(COUNT, prompt="Go")
    async with running_gateway(triton.address, model=model, lora=lora) as gateway:

        async def call(delay_s):
            await asyncio.sleep(delay_s)
            return await gateway.post("/generate", json={"inputs": "Go", "model": "sql"})

        replies = await asyncio.gather(*(call(n / 200) for n in range(30)))
    assert {reply.json()["generated_text"] for reply in replies} == {COUNT}
    assert sent(upload, "lora_config") == [[1, 0, 2]]
    assert not any(sent(played, "lora_weights"))


async def test_a_request_carries_the_weights_if_they_are_evicted_at_once(triton, script, lora):
    script("a", prompt="Hi", forgets_adapter=True)
    async with running_gateway(triton.address, lora=lora) as gateway:
        reply = await gateway.generate(played := script(COUNT), model="sql")
    assert reply.json()["generated_text"] == COUNT
    assert list(map(bool, sent(played, "lora_weights"))) == [False, False, False, True]


async def test_a_client_that_leaves_does_not_stop_an_upload_that_others_wait_for(
    triton, script, lora
):
    upload = script("a", prompt="Hi", gate_at=0)
    async with running_gateway(triton.address, lora=lora) as gateway:
        leaving = asyncio.create_task(gateway.generate(script(COUNT), model="sql"))
        await upload.received()
        leaving.cancel()
        staying = asyncio.create_task(gateway.generate(played := script(COUNT), model="sql"))
        await played.received()
        upload.open_gate()
        assert (await staying).json()["generated_text"] == COUNT
    assert len(sent(upload, "lora_config")) == 1


async def test_refused_or_changed_weights_are_an_error_and_never_the_base_model(
    triton, script, lora, tmp_path
):
    error = "Expected lora weights to be the same data type as base model"
    upload = script([], prompt="Hi", then="fail", error=error, forgets_adapter=True)
    async with running_gateway(triton.address, lora=lora) as gateway:
        for _ in range(3):
            reply = await gateway.generate(script("a"), model="sql")
            assert "cannot use this adapter" in reply.text
        assert len(sent(upload, "lora_config")) == 1
    async with running_gateway(triton.address, lora=lora) as gateway:
        write_adapter(tmp_path / "sql", matrices(rank=1))
        assert "have changed" in (await gateway.generate(script("a"), model="sql")).text
        assert (await gateway.generate(script("a"))).is_success


async def test_an_adapter_stays_on_one_replica_and_follows_a_stream_to_another(
    own_repository, lora
):
    script = own_repository.script
    with running_triton(own_repository.models) as a, running_triton(own_repository.models) as b:
        async with running_gateway([a.address, b.address], lora=lora) as gateway:
            upload = script("a", prompt="Hi")
            for _ in range(6):
                await gateway.generate(script(COUNT), model="sql")
            [pid] = [entry["pid"] for entry in upload.journal() if "ended" not in entry]
            stream = gateway.follow(played := script(COUNT, gate_at=1), model="sql")
            await stream.reaches(1)
            next(each for each in (a, b) if each.process.pid == pid).process.kill()
            assert (await stream)[-1]["generated_text"] == COUNT
    assert len(sent(upload, "lora_config")) == 2
    assert all(sent(played, "lora_task_id"))
