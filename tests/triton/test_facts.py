"""What the gateway learns from a text backend: its context size, and whether it adds a BOS."""

import json
import re
import shutil
from unittest.mock import patch

import pytest
from tritonclient.grpc.aio import InferenceServerClient

from gateway.cpu.server import running_triton
from gateway.triton import errors, own_requests
from tests.support.gateway import running_gateway
from tests.support.tokenizers import folder, ids
from tests.support.triton import Repository, eventually

pytestmark = pytest.mark.slow


async def context_of(gateway):
    return (await gateway.get("/v1/models")).json()["data"][0]["max_model_len"]


@pytest.mark.parametrize("model", ["vllm", "vllm_old"])
async def test_vllms_own_context_is_shown_and_used(triton, script, model):
    async with running_gateway(triton.address, model=model) as gateway:
        [info] = (await gateway.get("/info")).json()["models"]
        assert info["limits"] == {"max_total_tokens": 2048, "max_input_tokens": 2047}
        assert await context_of(gateway) == 2048
        script(" one", prompt=" a" * 2040)
        body = {"prompt": " a" * 5000, "max_tokens": 8, "truncate_prompt_tokens": -1}
        reply = await gateway.post("/v1/completions", json=body)
    assert reply.json()["choices"][0]["text"] == " one"


async def test_an_embedding_may_fill_the_context_that_an_embedding_model_tells(triton):
    async with running_gateway(triton.address, model="vllm_embedding") as gateway:
        assert await context_of(gateway) == 2048
        fits, too_long = [
            await gateway.post("/v1/embeddings", json={"input": [5] * size})
            for size in (2048, 2049)
        ]
    assert (fits.status_code, too_long.status_code) == (200, 400)
    assert "takes 2048 input tokens" in too_long.text


async def test_a_backend_that_does_not_tell_is_served_and_not_asked_again(triton, script):
    played = script(" one", prompt="Go")
    with (
        patch("gateway.triton.errors.TOO_LONG", re.compile("another wording")),
        patch.object(own_requests, "_ask", wraps=own_requests._ask) as asked,
    ):
        async with running_gateway(triton.address, model="vllm") as gateway:
            at_start = asked.call_count
            assert await context_of(gateway) == 8192
            assert (await gateway.generate(played, inputs="Go")).is_success
            unsafe = await gateway.generate(played, inputs="Go", min_new_tokens=2)
    assert (at_start, asked.call_count) == (2, 2)
    assert (unsafe.status_code, "--max-total-tokens" in unsafe.text) == (422, True)


async def test_a_backend_that_is_only_busy_is_asked_again(triton, script, monkeypatch):
    monkeypatch.setattr(own_requests, "RETRY_AFTER_S", (0, 0, 0))
    reported, busy = errors.reported, ["Exceeds maximum queue size"] * 2
    monkeypatch.setattr(errors, "reported", lambda text: reported(busy.pop() if busy else text))
    async with running_gateway(triton.address, model="vllm") as gateway:
        assert (await context_of(gateway), busy) == (2048, [])


async def test_the_context_is_learnt_again_when_triton_reloads_the_model(tmp_path):
    repository = Repository(tmp_path)
    repository.add("vllm", "vllm")
    flags = ["--model-control-mode=explicit", "--load-model=vllm"]
    with running_triton(repository.models, flags=flags) as triton:
        async with running_gateway(triton.address, model="vllm") as gateway:
            [replica] = gateway.model.fleet.replicas
            await eventually(lambda: replica._requests_served)
            (repository.models / "vllm" / "1" / "context").write_text("20000")
            async with InferenceServerClient(triton.address) as client:
                await client.load_model("vllm")

            async def is_learnt():
                return await context_of(gateway) == 20_000

            await eventually(is_learnt)


@pytest.fixture(scope="module")
def bos_backends(tmp_path_factory):
    """A Triton whose models count prompts by two tokenizers, of which only Mistral's adds a BOS."""
    repository = Repository(tmp_path_factory.mktemp("bos"))
    for name in ("smollm2", "mistral"):
        repository.add(name, "vllm", counts_with=folder(name) / "tokenizer.json")
    with running_triton(repository.models) as triton:
        yield triton, repository


def copy_of(name, target, file, changes):
    shutil.copytree(folder(name), target, ignore=shutil.ignore_patterns("model*"))
    (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | changes))
    return str(target)


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"inputs": "Go"}, "<|im_start|>Go"),
        ({"inputs": "<|im_start|>Go"}, "<|im_start|>Go"),
        ({"inputs": "Go", "add_special_tokens": False}, "Go"),
    ],
)
async def test_a_bos_that_the_backend_does_not_add_is_sent_in_the_text(
    bos_backends, tmp_path, fields, sent
):
    triton, repository = bos_backends
    own = copy_of("smollm2", tmp_path / "own", "tokenizer_config.json", {"add_bos_token": True})
    repository.script(" one", prompt=sent)
    async with running_gateway(triton.address, model="smollm2", tokenizer=own) as gateway:
        reply = (await gateway.post("/generate", json=fields)).json()
    assert (reply["generated_text"], reply["details"]["input_length"]) == (" one", len(ids(sent)))


@pytest.mark.parametrize("own_adds_it", [True, False])
async def test_a_bos_that_the_backend_adds_is_not_sent_too(bos_backends, tmp_path, own_adds_it):
    triton, repository = bos_backends
    changes = {} if own_adds_it else {"post_processor": None}
    own = copy_of("mistral", tmp_path / "own", "tokenizer.json", changes)
    played = repository.script(" one", prompt="Go")
    async with running_gateway(triton.address, model="mistral", tokenizer=own) as gateway:
        await gateway.post("/generate", json={"inputs": "<s>Go"})
    assert [entry["inputs"]["text_input"] for entry in played.journal()[:1]] == [["Go"]]
