"""Starting with one flag, what the gateway then says, and a tokenizer that is not the model's."""

import json
import shutil
from functools import partial

import pytest

from gateway.cpu.server import running_triton
from gateway.errors import SetupError
from gateway.model import discovery
from gateway.model.discovery import completed
from gateway.settings import Settings
from gateway.triton.catalog import Undecided
from tests.support.gateway import Client, command, running_gateway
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


async def test_the_tokenizer_is_compared_with_that_of_nvidias_preprocessing(empty):
    empty.add("tensorrt_llm")
    empty.add(
        "preprocessing", "vllm", without=["sampling_parameters"], tokenizer_dir=folder("gpt2")
    )
    with running_triton(empty.models) as triton:
        flags = ["--triton", triton.address, "--tokenizer", folder("smollm2"), "--port", 0]
        with command("serve", *flags) as served:
            await served.says("another vocabulary")


async def warnings_of(gateway):
    return " ".join((await gateway.get("/info")).json()["models"][0]["warnings"])


async def test_a_tokenizer_that_tritons_config_disagrees_with_is_warned_of(empty, tmp_path, caplog):
    shutil.copytree(folder("smollm2"), tmp_path / "copy", ignore=shutil.ignore_patterns("model*"))
    empty.add("same", tokenizer_dir=tmp_path / "copy")
    empty.add("other", tokenizer_dir=folder("gpt2"))
    with running_triton(empty.models) as triton:
        async with running_gateway(triton.address, model="same") as gateway:
            assert await warnings_of(gateway) == ""
        async with running_gateway(triton.address, model="other") as gateway:
            assert "another vocabulary" in await warnings_of(gateway)
    assert caplog.text.count("triton-gateway check") == 1


@pytest.mark.parametrize(
    ("size", "is_wrong"), [(49152, False), (49280, False), (50257, True), (32000, True)]
)
async def test_so_is_one_that_the_engines_size_disagrees_with(triton, tmp_path, size, is_wrong):
    engine = {"pretrained_config": {"vocab_size": size}, "build_config": {"max_seq_len": 99}}
    (tmp_path / "config.json").write_text(json.dumps(engine))
    async with running_gateway(triton.address, engine_config=tmp_path) as gateway:
        assert (f"the engine's vocabulary has {size}" in await warnings_of(gateway)) == is_wrong


async def test_so_is_one_that_lacks_an_id_which_comes_back(triton, script, caplog):
    async with running_gateway(triton.address) as gateway:
        generate = partial(gateway.generate, script([5, 60_000, 70_000]))
        assert await warnings_of(gateway) == ""
        assert [(await generate()).status_code for _ in range(2)] == [200, 200]
        assert "generated the id 60000" in await warnings_of(gateway)
    assert caplog.text.count("triton-gateway check") == 1
