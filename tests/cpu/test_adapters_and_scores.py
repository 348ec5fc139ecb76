"""Adapters, biases and scores through the gateway and the CPU engine, beside peft."""

import asyncio
import logging
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from gateway.cpu.launch import MODEL, write_model
from gateway.cpu.model_runner import KvCache, ModelRunner
from gateway.cpu.server import running_triton
from gateway.lora.weights import read_weights
from tests.support.adapters import tensor_of
from tests.support.gateway import events_of, running_gateway
from tests.support.teams import as_team, key
from tests.support.tokenizers import ids
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

TEXT = "The café is open, " * 40 + "and"  # Longer than a cache block, and than a forward pass.
PROMPT = ids(TEXT)
CONFIGS = {
    "all": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"},
    "rs": {"r": 2, "use_rslora": True, "target_modules": ["v_proj", "up_proj"]},
    "ranks": {"r": 2, "rank_pattern": {"gate_proj": 6}, "target_modules": ["k_proj", "gate_proj"]},
}


@pytest.fixture(scope="module")
def references(tiny_text_model, tmp_path_factory):
    """Each adapter on its model in peft, the base model, and the folder of the adapters."""
    folder, models = tmp_path_factory.mktemp("adapters"), {}
    for seed, (name, config) in enumerate(CONFIGS.items()):
        torch.manual_seed(seed)
        base = AutoModelForCausalLM.from_pretrained(tiny_text_model)
        models[name] = get_peft_model(base, LoraConfig(init_lora_weights=False, **config)).eval()
        models[name].save_pretrained(folder / name)
    return models | {"base": AutoModelForCausalLM.from_pretrained(tiny_text_model)}, folder


@pytest.fixture(scope="module")
async def gateway(tiny_text_model, references, tmp_path_factory):
    models, folder = references
    repository, size = tmp_path_factory.mktemp("models"), models["base"].config.vocab_size
    write_model(repository, hf_model=tiny_text_model, vocab_size=str(size), cached_adapters="2")
    settings = {"tokenizer": tiny_text_model, "served_name": "base", "max_logits_mib": 64}
    settings["lora"] = {name: str(folder / name) for name in CONFIGS}
    with running_triton(repository) as triton:
        async with running_gateway(triton.address, model=MODEL, **settings) as gateway:
            yield gateway


@torch.no_grad()
def logprobs_of(model, sequence):
    return model(torch.tensor([sequence])).logits[0].log_softmax(1)


def greedy(model, count=12):
    sequence = list(PROMPT)
    for _ in range(count):
        sequence.append(int(logprobs_of(model, sequence)[-1].argmax()))
    return sequence[len(PROMPT) :]


async def generated(gateway, **fields):
    body = {"inputs": PROMPT, "max_tokens": 12, "ignore_eos": True} | fields
    events = events_of(await gateway.post("/generate_stream", json=body))
    return [event["token"]["id"] for event in events]


async def completion(gateway, **fields):
    reply = await gateway.post("/v1/completions", json={"prompt": TEXT, "temperature": 0} | fields)
    assert reply.is_success, reply.text
    return reply.json()["choices"][0]


async def test_adapters_give_pefts_tokens_through_evictions(gateway, references, caplog):
    caplog.set_level(logging.INFO, "gateway.lora")
    expected = {name: greedy(model) for name, model in references[0].items()}
    assert len(set(map(tuple, expected.values()))) == len(expected)
    for name in [*expected, *expected]:
        assert await generated(gateway, model=name) == expected[name]
    assert caplog.text.count("Sending the weights") == 6  # Three adapters take turns in two places.
    names = [*expected] * 4
    together = await asyncio.gather(*(generated(gateway, model=name) for name in names))
    assert together == [expected[name] for name in names]


def test_two_adapters_and_the_base_model_share_one_forward_pass(tiny_text_model, references):
    (models, folder), runner, names = (
        references,
        ModelRunner(tiny_text_model),
        ["all", "base", "rs"],
    )

    def loaded(name):
        weights = read_weights(folder / name)
        return runner.lora.load(1, tensor_of(weights), weights.config_tensor())

    caches = [KvCache(None if name == "base" else loaded(name)) for name in names]
    logits = runner.forward([(cache, PROMPT[: 5 + n]) for n, cache in enumerate(caches)])
    for n, name in enumerate(names):
        expected = logprobs_of(models[name], PROMPT[: 5 + n])[-1]
        assert torch.allclose(logits[n][0].log_softmax(0), expected, atol=1e-3)


async def test_a_bias_bans_a_token_or_forces_one(gateway):
    [first] = await generated(gateway, max_tokens=1)
    assert first not in await generated(gateway, logit_bias={str(first): -100})
    assert await generated(gateway, logit_bias={"500": 100}) == [500] * 12


@pytest.mark.parametrize("name", ["base", "all"])
@pytest.mark.parametrize("max_tokens", [0, 3])
async def test_an_echo_has_transformers_own_scores(gateway, references, name, max_tokens):
    choice = await completion(gateway, model=name, echo=True, logprobs=2, max_tokens=max_tokens)
    sequence, scores = PROMPT + greedy(references[0][name], max_tokens), choice["logprobs"]
    expected = logprobs_of(references[0][name], sequence)[:-1]
    own = expected.gather(1, torch.tensor(sequence[1:])[:, None])[:, 0]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert scores["token_logprobs"][1:] == pytest.approx(own.tolist(), abs=2e-3)
    best = [max(top.values()) for top in scores["top_logprobs"][1:]]
    assert best == pytest.approx(expected.max(1).values.tolist(), abs=2e-3)
    assert (choice["text"][: len(TEXT)], choice["finish_reason"]) == (TEXT, "length")
    placed = zip(scores["tokens"][: len(PROMPT)], scores["text_offset"], strict=False)
    assert all(TEXT.startswith(token, offset) for token, offset in placed)


async def test_a_streamed_echo_has_the_same_scores(gateway):
    body = {"prompt": TEXT, "temperature": 0, "echo": True, "logprobs": 1, "max_tokens": 3}
    whole = (await completion(gateway, **body))["logprobs"]["token_logprobs"]
    events = events_of(await gateway.post("/v1/completions", json=body | {"stream": True}))
    streamed = [p for e in events for p in e["choices"][0]["logprobs"]["token_logprobs"]]
    assert streamed == pytest.approx(whole, abs=1e-3)


async def test_an_echo_ends_with_one_generated_entry_even_if_that_is_eos(gateway):
    eos = str(gateway.model.tokenizer.end_ids[0])
    choice = await completion(gateway, echo=True, logprobs=1, max_tokens=1, logit_bias={eos: 100})
    assert (choice["text"], len(choice["logprobs"]["tokens"])) == (TEXT, len(PROMPT) + 1)


async def test_prompt_logprobs_have_vllms_form(gateway, references):
    first, *rest = (await completion(gateway, prompt_logprobs=3, max_tokens=1))["prompt_logprobs"]
    expected = logprobs_of(references[0]["base"], PROMPT)
    assert first is None
    for token_id, listed, row in zip(PROMPT[1:], rest, expected, strict=False):
        assert set(map(int, listed)) == {token_id, *row.topk(3).indices.tolist()}
        rank = int((row > row[token_id]).sum()) + 1
        assert listed[str(token_id)]["rank"] == pytest.approx(rank, rel=0.01)
    body = {"messages": [{"role": "user", "content": "Hi"}], "prompt_logprobs": 0, "max_tokens": 1}
    chat = (await gateway.post("/v1/chat/completions", json=body)).json()
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


async def test_tgi_gets_its_prefill_and_top_tokens_before_the_temperature(gateway, references):
    fields = {"decoder_input_details": True, "top_n_tokens": 2, "temperature": 0.3, "seed": 1}
    reply = await gateway.post("/generate", json={"inputs": TEXT, "max_tokens": 4} | fields)
    details = reply.json()["details"]
    tokens = details["prefill"] + details["tokens"]
    sequence = [token["id"] for token in tokens]
    expected = logprobs_of(references[0]["base"], sequence)
    assert sequence[: len(PROMPT)] == PROMPT
    own = [float(row[token_id]) for row, token_id in zip(expected, sequence[1:], strict=False)]
    assert [token["logprob"] for token in tokens[1:]] == pytest.approx(own, abs=2e-3)
    tops = [[token["id"] for token in top] for top in details["top_tokens"]]
    assert tops == expected[len(PROMPT) - 1 : -1].topk(2).indices.tolist()


async def test_logits_over_the_limit_are_refused_before_they_are_made(gateway):
    for fields, sentence in [
        ({"prompt": TEXT * 2, "echo": True, "logprobs": 0}, "length to be at most 340"),
        ({"logprobs": 2, "max_tokens": 341}, "max_tokens to be at most 340"),
        ({"prompt_logprobs": 20, "n": 256}, "Send fewer prompts"),
    ]:
        reply = await gateway.post("/v1/completions", json={"prompt": TEXT} | fields)
        assert (reply.status_code, sentence in reply.text) == (400, True), reply.text
    assert (await completion(gateway, logprobs=1, max_tokens=341, stop=" "))["logprobs"]["tokens"]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 1}
    reply = await gateway.post("/v1/chat/completions", json=chat | {"ignore_eos": True})
    assert reply.json()["usage"]["completion_tokens"] == 340


async def test_requests_for_logits_take_turns_and_one_that_leaves_frees_its_share(gateway):
    body = {"prompt": "Hi", "logprobs": 2, "max_tokens": 340, "ignore_eos": True, "stream": True}
    async with gateway.stream("POST", "/v1/completions", json=body | {"n": 9}) as reply:
        running = set()
        async for line in reply.aiter_lines():
            running |= set(re.findall(r'"index":(\d+)', line))
            if len(running) == 4:
                break
        assert gateway.model.logits.used == 4 * 340
    assert (await completion(gateway, logprobs=2, max_tokens=2))["finish_reason"] == "length"
    await eventually(lambda: gateway.model.logits.used == 0)


async def test_a_key_that_goes_first_gets_the_next_room_for_logits(gateway):
    keys, settings = [key("a"), key("urgent", priority=1)], gateway.model.settings
    shared = settings.model_dump(include={"triton", "model", "tokenizer", "max_logits_mib"})
    body = {"prompt": "Hi", "logprobs": 2, "max_tokens": 340, "ignore_eos": True}
    async with (
        running_gateway(**shared, keys=keys) as own,
        as_team(own, "a") as team,
        as_team(own, "urgent") as urgent,
    ):
        many = asyncio.create_task(team.post("/v1/completions", json=body | {"n": 16}))
        await eventually(lambda: own.model.logits.used)
        assert (await urgent.post("/v1/completions", json=body | {"max_tokens": 2})).is_success
        assert await own.metric("key_output_tokens_total", key="a") < 8 * 340
        many.cancel()
