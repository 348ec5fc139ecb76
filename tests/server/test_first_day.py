"""Starting with one flag, what the gateway then says, and a tokenizer that is not the model's."""

import pytest

from gateway.config.settings import Settings
from gateway.cpu.server import running_triton
from gateway.errors import SetupError
from gateway.model import discovery
from gateway.model.discovery import completed
from gateway.triton.client import Undecided
from tests.support.gateway import Client, command
from tests.support.teams import free_port
from tests.support.tokenizers import folder
from tests.support.triton import Repository, eventually

pytestmark = pytest.mark.slow

CONTROLLED = ["--model-control-mode=explicit"]


@pytest.fixture
def empty(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "FOUND", {})
    return Repository(tmp_path)


def test_tensorrt_llm_is_taken_even_before_it_is_loaded(empty):
    empty.add("tensorrt_llm")
    empty.add("other", "vllm")
    with running_triton(empty.models, flags=[*CONTROLLED, "--load-model=other"]) as triton:
        assert completed(Settings(triton=triton.address, tokenizer="t")).model == "tensorrt_llm"
        with pytest.raises(Undecided, match="'tensorrt_llm' is not ready"):
            completed(Settings(triton=triton.address))


def test_an_engine_and_its_wrappers_are_one_model_whose_files_are_found(empty, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    empty.add("llama", gpt_model_path=tmp_path, tokenizer_dir="${tokenizer_dir}")
    empty.add("bls", "bls", tensorrt_llm_model_name="llama")
    empty.add(
        "preprocessing", "vllm", without=["sampling_parameters"], tokenizer_dir=folder("gpt2")
    )
    with running_triton(empty.models) as triton:
        found = completed(given := Settings(triton=["127.0.0.1:1", triton.address]))
    assert (found.model, found.tokenizer) == ("llama", str(folder("gpt2")))
    assert (found.engine_config, found.served_name) == (tmp_path, ["openai-community/gpt2"])
    assert completed(given) == found  # Triton is down now, as it may be at a reload.


def test_what_triton_cannot_tell_is_asked_for(empty):
    empty.add("a", "vllm")
    empty.add(
        "preprocessing", "vllm", without=["sampling_parameters"], tokenizer_dir=folder("gpt2")
    )
    empty.add("b", "vllm", tokenizer_dir="/on/tritons/disk")
    with running_triton(empty.models) as triton:
        for given, sentence in [
            ({}, r"choose one with --model \(a, b\)"),
            ({"model": "a"}, "names no tokenizer. Give --tokenizer"),
            ({"model": "b"}, "'/on/tritons/disk', which cannot be read here. Give --tokenizer"),
        ]:
            with pytest.raises(SetupError, match=sentence) as raised:
                completed(Settings(triton=triton.address, **given))
            assert not isinstance(raised.value, Undecided)
        with pytest.raises(
            Undecided, match=r"no model 'c': set --model .* \(a, b, preprocessing\)"
        ):
            completed(Settings(triton=triton.address, model="c"))


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--workers", 2],
        ["--tokenizer", "SMOLLM2"],
        ["--tokenizer", "SMOLLM2", "--model", "mine"],
    ],
)
async def test_it_waits_for_triton_and_then_serves_its_one_model(empty, flags):
    empty.add("mine", tokenizer_dir=folder("smollm2"))
    port, flags = free_port(), [folder("smollm2") if f == "SMOLLM2" else f for f in flags]
    with command("serve", "--triton", f"127.0.0.1:{port}", "--port", 0, *flags) as served:
        async with Client(await served.url()) as client:
            played = empty.script(" hi")
            assert (await client.generate(played)).status_code == 503
            assert (await client.is_healthy(), (await client.get("/live")).is_success) == (
                False,
                True,
            )
            await served.says("its gRPC port")
            with running_triton(empty.models, port=port):
                await eventually(client.is_healthy)
                assert (await client.generate(played)).json()["generated_text"] == " hi"
                await served.says("from model 'mine' .*\n  backend: engine")


async def test_one_message_says_what_was_chosen_and_info_agrees(triton):
    flags = ["--triton", triton.address, "--model", "unguided", "--tool-parser", "hermes"]
    with command("serve", *flags, "--tokenizer", folder("smollm2"), "--port", 0) as served:
        async with Client(await served.url()) as client:
            [info] = (await client.get("/info")).json()["models"]
    message = served.output().partition("Serving")[2]
    assert f"backend: {info['dialect']} ({info['release']})" in message
    assert f"context: {info['limits']['max_total_tokens']} tokens" in message
    assert (info["tool_parser"], "parsers: tools hermes" in message) == ("hermes", True)
    assert f"off: grammar: {info['missing_abilities']['grammar']}" in message
    assert all(ability in message for ability in info["missing_abilities"])


async def test_an_adapter_that_the_engine_needs_and_cannot_find_stops_the_start(triton):
    flags = ["--triton", triton.address, "--tokenizer", folder("smollm2"), "--lora", "a=./absent"]
    with command("serve", *flags, "--port", 0) as served:
        assert await served.status() == 1
    assert "The adapter a cannot be served" in served.messages()[-1]
