"""A model whose tokenizer is proven wrong is not served, and one that may be right is."""

import json
import shutil

import pytest
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.grpc.model_config_pb2 import ModelConfig

from gateway.cpu.server import running_triton
from gateway.errors import SetupError
from gateway.triton.tokenizer_check import check_tokenizer
from tests.support.gateway import running_gateway
from tests.support.tokenizers import folder, tokenizer
from tests.support.triton import Repository, eventually

pytestmark = pytest.mark.slow


async def refusal_of(gateway):
    """The reason that the model is not served, or None if it is."""
    reply = await gateway.post("/generate", json={"inputs": "Go"})
    assert reply.is_success == await gateway.is_healthy()
    if reply.is_success:
        return None
    assert reply.status_code == 503
    assert (await gateway.post("/tokenize", json={"inputs": "Go"})).json() == reply.json()
    assert reply.json()["error"] in (await gateway.get("/info")).json()["models"][0]["warnings"]
    return reply.json()["error"]


def copy_of_smollm2(target, *left_out):
    return shutil.copytree(
        folder("smollm2"), target, ignore=shutil.ignore_patterns("model*", *left_out)
    )


async def test_the_tokenizer_that_tritons_config_names_may_differ_only_in_added_tokens(tmp_path):
    file = copy_of_smollm2(tmp_path / "tuned") / "tokenizer.json"
    file.write_text(file.read_text().replace("<repo_name>", "<|renamed|>"))
    repository = Repository(tmp_path)
    repository.add("tuned", tokenizer_dir=file.parent)
    repository.add("elsewhere", tokenizer_dir="/on/tritons/disk")
    repository.add("other", tokenizer_dir=folder("gpt2"))
    repository.add("wrapper", "bls", tensorrt_llm_model_name="other")
    refusals = []
    with running_triton(repository.models) as triton:
        for model in ("tuned", "elsewhere", "other", "wrapper"):
            async with running_gateway(triton.address, model=model) as gateway:
                refusals.append("another vocabulary" in str(await refusal_of(gateway)))
    assert refusals == [False, False, True, True]


@pytest.mark.parametrize(
    ("engines", "is_wrong"),
    [(["tensorrt_llm", "draft"], True), (["llama"], True), (["llama", "qwen"], False)],
)
async def test_nvidias_preprocessing_names_the_tokenizer_of_its_own_engine(
    tmp_path, engines, is_wrong
):
    repository = Repository(tmp_path)
    for engine in engines:
        repository.add(engine)
    repository.add(
        "preprocessing", "vllm", without=["sampling_parameters"], tokenizer_dir=folder("gpt2")
    )
    with running_triton(repository.models) as triton:
        async with running_gateway(triton.address, model=engines[0]) as gateway:
            assert bool(await refusal_of(gateway)) == is_wrong


@pytest.mark.parametrize(
    ("size", "has_config", "is_wrong"),
    [
        (49152, True, False),
        (49280, True, False),
        (50257, True, True),
        (32000, True, True),
        (51200, False, False),
        (128256, False, True),
    ],
)
async def test_the_engines_vocabulary_may_be_padded(triton, tmp_path, size, has_config, is_wrong):
    engine = {"pretrained_config": {"vocab_size": size}, "build_config": {"max_seq_len": 99}}
    (tmp_path / "config.json").write_text(json.dumps(engine))
    own = folder("smollm2") if has_config else copy_of_smollm2(tmp_path / "own", "config.json")
    async with running_gateway(
        triton.address, engine_config=tmp_path, tokenizer=str(own)
    ) as gateway:
        assert (f"vocabulary has {size}" in str(await refusal_of(gateway))) == is_wrong


async def test_an_id_beyond_any_padding_ends_the_serving_of_the_model(triton, script):
    async with running_gateway(triton.address) as gateway:
        padding, garbage = [await gateway.generate(script([5, i])) for i in (49_200, 2**31 - 1)]
        assert (padding.status_code, garbage.status_code) == (200, 502)
        assert await refusal_of(gateway) is None
        assert (await gateway.generate(script([5, 60_000]))).status_code == 503
        await gateway.model.fleet.replicas[0]._probe()
        assert "generated the id 60000" in await refusal_of(gateway)


def test_a_tokenizer_that_is_replaced_on_disk_is_compared_again(tmp_path):
    config = ModelConfig(parameters={"tokenizer_dir": {"string_value": str(tmp_path)}})
    shutil.copyfile(folder("gpt2") / "tokenizer.json", tmp_path / "tokenizer.json")
    with pytest.raises(SetupError, match="another vocabulary"):
        check_tokenizer(tokenizer("smollm2"), [config], None)
    shutil.copyfile(folder("smollm2") / "tokenizer.json", tmp_path / "tokenizer.json")
    check_tokenizer(tokenizer("smollm2"), [config], None)


async def test_a_refused_model_is_served_again_once_triton_has_reloaded_it(own_repository):
    flags = ["--model-control-mode=explicit", "--load-model=tensorrt_llm"]
    with running_triton(own_repository.models, flags=flags) as triton:
        async with running_gateway(triton.address) as gateway:
            await gateway.generate(own_repository.script([5, 60_000]))
            await eventually(lambda: gateway.model.fleet.replicas[0]._requests_served)
            assert await gateway.is_unhealthy()
            (own_repository.models / "tensorrt_llm" / "1" / "new weights").touch()
            async with InferenceServerClient(triton.address) as client:
                await client.load_model("tensorrt_llm")
            await eventually(gateway.is_healthy)
