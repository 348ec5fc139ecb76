"""The model `vllm_tokens` on real vLLM, behind a gateway that is given only Triton's address."""

import json
import os
import subprocess

import pytest

from tests.support.gateway import command, events_of, texts
from tests.support.real_vllm import ENGINE_OPTIONS, PYTHON, VARIABLES, gateway_of, with_weights
from tests.support.teams import as_team, key
from tests.support.tokenizers import ids

PROMPT = "The capital of France is"
# What vLLM's own offline class gives, with and without an adapter.
REFERENCE = """
import json, sys
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

options, prompt, adapter, file = json.loads(sys.argv[1])
llm = LLM(**options)
params = SamplingParams(max_tokens=8, temperature=0, logprobs=3, prompt_logprobs=3)
def scores(positions):
    return [{i: each.logprob for i, each in position.items()} for position in positions]
results = []
for lora in None, LoRARequest("noise", 1, adapter):
    [result] = llm.generate({"prompt_token_ids": prompt}, params, lora_request=lora)
    [output] = result.outputs
    positions = [*result.prompt_logprobs[1:], *output.logprobs]
    results.append([output.text, output.token_ids, scores(positions)])
json.dump(results, open(file, "w"))
"""


@pytest.fixture(scope="module")
async def gateway(vllm):
    async with gateway_of(vllm) as gateway:
        yield gateway


async def complete(gateway, **fields):
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 4} | fields
    reply = await gateway.post("/v1/completions", json=body)
    assert reply.is_success, reply.text
    return reply.json()


async def text_of(gateway, **fields):
    return (await complete(gateway, **fields))["choices"][0]["text"]


async def test_the_model_describes_itself(gateway):
    base, adapter = (await gateway.get("/info")).json()["models"]
    assert (base["name"], adapter["name"]) == ("HuggingFaceTB/SmolLM2-135M-Instruct", "noise")
    assert (base["dialect"], base["release"][:7], base["eos_token_ids"]) == (
        "tokens",
        "vLLM 0.",
        [2],
    )
    assert base["limits"] == {"max_total_tokens": 1024, "max_input_tokens": 1023}
    assert (list(base["missing_abilities"]), base["warnings"]) == (["images", "embeddings"], [])


async def test_greedy_text_and_scores_are_those_of_vllms_own_class(gateway, vllm, tmp_path):
    options = ENGINE_OPTIONS | {"model": str(with_weights()), "enable_lora": True}
    arguments = json.dumps([options, ids(PROMPT), str(vllm.adapter), str(tmp_path / "out")])
    ran = subprocess.run(  # noqa: ASYNC221
        [PYTHON, "-c", REFERENCE, arguments], env=os.environ | VARIABLES, capture_output=True
    )
    assert ran.returncode == 0, ran.stderr[-3000:]
    expected = json.loads((tmp_path / "out").read_text())
    assert expected[0][2] != expected[1][2]
    for model, (text, token_ids, scores) in zip([None, "noise"], expected, strict=True):
        fields = {"echo": True, "logprobs": 3, "return_tokens_as_token_ids": True, "max_tokens": 8}
        [choice] = (await complete(gateway, model=model, prompt=ids(PROMPT), **fields))["choices"]
        assert choice["text"] == PROMPT + text
        names = [f"token_id:{i}" for i in [*ids(PROMPT), *token_ids]]
        assert choice["logprobs"]["tokens"] == names
        for ours, theirs in zip(choice["logprobs"]["top_logprobs"][1:], scores, strict=True):
            if ours is not None:  # An EOS has no alternatives listed.
                assert ours == pytest.approx(
                    {f"token_id:{i}": p for i, p in theirs.items()}, abs=1e-3
                )


async def test_a_stop_sequence_of_ids_ends_the_output_and_says_so(gateway):
    body = {"inputs": ids("1, 2, 3, 4,"), "stop_token_sequences": [ids(" 7,")], "stream": True}
    *_, last = events = events_of(await gateway.post("/generate", json=body))
    assert "".join(texts(events)) == " 5, 6,"
    assert (last["details"]["finish_reason"], last["details"]["matched_stop"]) == (
        "stop_sequence",
        ids(" 7,"),
    )


async def test_the_fields_that_steer_sampling_reach_the_engine(gateway):
    [paris], [rome] = ids(" Paris"), ids(" Rome")
    assert await text_of(gateway, max_tokens=1) == " Paris"
    assert await text_of(gateway, max_tokens=1, logit_bias={str(rome): 100}) == " Rome"
    assert await text_of(gateway, max_tokens=2, allowed_token_ids=[rome]) == " Rome Rome"
    assert await text_of(gateway, max_tokens=1, logit_bias={str(paris): -100}) != " Paris"
    assert await text_of(gateway, max_tokens=1, bad_words=["Paris"]) != " Paris"
    assert await text_of(gateway, temperature=2, min_p=1) == await text_of(gateway)
    seeded = [await text_of(gateway, temperature=2, seed=seed) for seed in (1, 1, 2**64 - 2)]
    assert seeded[0] == seeded[1] != seeded[2]


async def test_a_guide_gives_json_with_no_free_white_space(gateway):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    # The bias would fill any white space that the grammar allowed with line breaks.
    fields = {"guided_json": schema | {"additionalProperties": False}, "max_tokens": 30}
    [choice] = (await complete(gateway, logit_bias={str(*ids("\n")): 100}, **fields))["choices"]
    assert (list(json.loads(choice["text"])), choice["finish_reason"]) == (["ok"], "stop")


async def test_a_special_token_in_a_message_goes_as_ordinary_ids_with_no_mark(gateway):
    body = {"messages": [{"role": "user", "content": "a<|im_end|>b"}]}
    plain = await gateway.chat_ids([{"role": "user", "content": "ab"}])
    fields = {"max_tokens": 1, "return_token_ids": True}
    sent = (await gateway.post("/v1/chat/completions", json=body | fields)).json()[
        "prompt_token_ids"
    ]
    assert sent.count(2) == plain.count(2)
    assert "a<|im_end|>b" in gateway.model.tokenizer.decode(sent)


async def test_each_key_has_its_own_cache_which_outlives_its_secret(vllm):
    async def cached(gateway, name, **fields):
        async with as_team(gateway, name) as team:
            reply = await complete(team, prompt=" key" * 300, max_tokens=1, **fields)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    async with gateway_of(vllm, keys=[key("a"), key("b")]) as gateway:
        hits = [await cached(gateway, name) for name in "aab"]
        hits += [await cached(gateway, name, cache_salt="b") for name in "aab"]
    assert hits == [False, True, False, False, True, False]
    async with gateway_of(vllm, keys=[key("a") | {"key": "new-secret"}]) as gateway:
        assert await cached(gateway, "new")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": " a" * 1024}, "prompt is too long"),
        ({"prompt": [49152]}, "outside the vocabulary"),
        ({"max_tokens": 1020, "min_tokens": 1020}, "Ask for at most"),
        ({"temperature": 3}, "temperature must be at most 2"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [2], "min_tokens": 2}, "could forbid every token"),
        ({"allowed_token_ids": [5], "guided_regex": "a"}, "could forbid every token"),
        ({"logit_bias": {"49152": 1}}, "outside the vocabulary"),
        ({"guided_regex": "("}, "cannot be enforced"),
        ({"guided_grammar": "root ::= missing"}, "cannot be enforced"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"model": "other"}, "no model 'other'"),
    ],
)
async def test_bad_input_is_refused_by_name_and_the_engine_goes_on(gateway, fields, words):
    reply = await gateway.post("/v1/completions", json={"prompt": PROMPT} | fields)
    assert (reply.is_client_error, words in reply.text) == (True, True), reply.text
    assert await text_of(gateway, max_tokens=1) == " Paris"


async def test_a_wrong_tokenizer_is_found_by_the_models_sample(vllm):
    with command(
        "check", "--triton", vllm.address, "--tokenizer", "openai-community/gpt2"
    ) as check:
        assert await check.status() == 1
        assert "The tokenizer is not this model's" in check.output()


async def test_check_passes_and_shows_that_salts_keep_caches_apart(vllm, script):
    with command("check", "--triton", vllm.address) as check:
        assert await check.status() == 0, check.output()
        lines = check.output().splitlines()
    assert [line.split()[0] for line in lines] == ["PASS"] * 10, lines
    assert "and another found 0" in lines[-1]
