"""vLLM's own habits: token ids inside `logprobs`, a counted EOS, and values that it mishandles."""

import json

import openai
import pytest

from gateway.tokenizer import Tokenizer
from tests.chat.families import agent_folder
from tests.support.gateway import running_gateway, texts
from tests.support.tokenizers import ids, tokenizer

COUNT = " one two three four"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
async def vllm(triton):
    async with running_gateway(triton.address, model="vllm") as gateway:
        yield gateway


async def options_of(played):
    return json.loads((await played.received())["sampling_parameters"][0])


@pytest.mark.parametrize(
    ("fields", "text", "told"),
    [
        ({"stop_token_ids": ids(" three")}, " one two", ids(" three")),
        ({"stop_token_sequences": [ids(" two three")]}, " one", None),
        ({"stop": "<|im_start|>"}, COUNT, [1]),
    ],
)
async def test_stops_on_token_ids_match_exactly(vllm, script, fields, text, told):
    tokens = [*ids(COUNT), 1, *ids(" five")]
    played = script(tokens, prompt="Go")
    events = await vllm.events(played, inputs="Go", **fields)
    assert ("".join(texts(events)), events[-1]["details"]["finish_reason"]) == (
        text,
        "stop_sequence",
    )
    assert [event["token"]["id"] for event in events] == tokens[: len(events)]
    assert (await options_of(played)).get("stop_token_ids") == told


async def test_only_a_stop_id_that_vllm_was_told_can_be_overrun(vllm, script):
    played = script(COUNT, prompt="Go", honours_stops=False)
    told = await vllm.generate(played, inputs="Go", stop_token_ids=ids(" two"))
    untold = await vllm.generate(played, inputs="Go", stop_token_sequences=[ids(" one two")])
    assert (told.json()["code"], untold.status_code) == ("stop_overrun", 200)


@pytest.mark.parametrize("model", ["vllm", "vllm_old"])
async def test_further_end_ids_end_the_text(triton, script, model):
    played = script([*ids(" one"), 0, *ids(" two")], prompt="Go")
    async with running_gateway(triton.address, model=model, eos_token_ids=[0]) as gateway:
        result = (await gateway.generate(played, inputs="Go")).json()
    details = result["details"]
    assert (result["generated_text"], details["finish_reason"]) == (" one", "eos_token")
    assert details["generated_tokens"] == 1


@pytest.mark.parametrize("logprobs", [False, True], ids=["as text", "as ids"])
@pytest.mark.parametrize("burst", [1, 3])
@pytest.mark.parametrize(
    ("behaviour", "fields", "reason", "count"),
    [
        ({}, {}, "eos_token", 4),
        ({"eos": 7}, {}, "eos_token", 4),
        ({}, {"max_tokens": 5}, "eos_token", 4),
        ({}, {"stop": " three"}, "stop_sequence", 3),
    ],
)
async def test_eos_is_not_counted(vllm, script, logprobs, burst, behaviour, fields, reason, count):
    played = script(COUNT, prompt="Go", burst=burst, **behaviour)
    reply = await vllm.generate(played, inputs="Go", logprobs=logprobs, **fields)
    details = reply.json()["details"]
    assert (details["finish_reason"], details["generated_tokens"]) == (reason, count)
    assert ("logprobs" in await options_of(played)) == logprobs


async def test_top_logprobs_list_the_likeliest_tokens_beside_the_sampled_one(vllm, script):
    prompt = (await vllm.post("/tokenize", json={"messages": HELLO})).json()["prompt"]
    script(" one two", prompt=prompt)
    names = [tokenizer().piece(1000 + k).decode() for k in (1, 2, 3)]
    request = {"model": "vllm", "messages": HELLO, "top_logprobs": 3}
    chat = await vllm.sdk.chat.completions.create(**request, logprobs=True)
    first, _ = chat.choices[0].logprobs.content
    assert (first.token, first.logprob) == (" one", -2)
    assert [(top.token, top.logprob) for top in first.top_logprobs] == [
        (names[0], -0.125),
        (names[1], -0.25),
        (" one", -2),
    ]
    with pytest.raises(openai.BadRequestError, match="needs logprobs"):
        await vllm.sdk.chat.completions.create(**request)

    stream = await vllm.sdk.completions.create(model="vllm", prompt=prompt, logprobs=1, stream=True)
    tops = [top async for chunk in stream for top in chunk.choices[0].logprobs.top_logprobs]
    assert tops == [{names[0]: -0.125, " one": -2}, {names[0]: -0.125, " two": -2}]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["vllm", "vllm_old", "bls"])
async def test_a_closing_think_tag_that_is_a_special_token_is_never_lost(triton, script, model):
    folder, fields = agent_folder("<think>", "</think>"), {"chat_template_kwargs": {"opened": True}}
    vocab = Tokenizer.load(folder)
    tokens = vocab.encode("Hm.</think>Yes.")
    async with running_gateway(
        triton.address, model=model, tokenizer=folder, reasoning_parser="think"
    ) as gateway:
        body = {"messages": HELLO} | fields
        prompt = (await gateway.post("/tokenize", json=body)).json()["prompt"]
        pieces = [vocab.piece(i).hex() for i in tokens]
        script(tokens, prompt=prompt, pieces=pieces, special_ids=sorted(vocab.special_ids))
        reply = (await gateway.post("/v1/chat/completions", json=body)).json()
    if model == "bls":
        assert 'reasoning_effort "none" turns off, is not supported' in reply["error"]["message"]
    else:
        message = reply["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes.")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": 2.5}, "temperature must be at most 2"),
        ({"presence_penalty": -3}, "presence_penalty must be from -2 to 2"),
        ({"frequency_penalty": 3}, "frequency_penalty must be from -2 to 2"),
        ({"bad_words": ["the", "Berlin"]}, "cannot ban 'Berlin'"),
        ({"bad_words": ["\n"]}, "cannot ban '\\n'"),
        ({"min_new_tokens": 2048, "max_tokens": 2048}, "2048-token context"),
    ],
)
async def test_what_vllm_would_mishandle_is_refused_and_never_sent(vllm, script, fields, cause):
    played = script(COUNT, prompt="Go")
    reply = await vllm.generate(played, inputs="Go", **fields)
    assert (reply.status_code, played.journal()) == (422, [])
    assert cause in reply.json()["error"]


@pytest.mark.parametrize(
    ("route", "body", "is_sent"),
    [
        ("/v1/completions", {"prompt": "Go", "n": 2}, False),
        ("/v1/completions", {"prompt": "Go", "seed": -1}, False),
        ("/v2/models/vllm/generate", {"text_input": "Go", "temperature": 1}, False),
        ("/v1/completions", {"prompt": "Go", "seed": 0}, True),
        ("/generate", {"inputs": "Go", "do_sample": True}, True),
    ],
)
async def test_a_seed_is_sent_only_if_it_was_given_or_is_reported(
    vllm, script, route, body, is_sent
):
    played = script(COUNT, prompt="Go")
    reply = (await vllm.post(route, json=body)).json()
    seed = reply.get("details", body).get("seed") if is_sent else None
    assert ((await options_of(played)).get("seed"), seed is not None) == (seed, is_sent)


async def test_any_number_of_stops_match_although_vllm_takes_only_four(vllm, script):
    played = script(COUNT, prompt="Go")
    reply = await vllm.generate(played, inputs="Go", stop=[*"ABCDE", " three"])
    assert reply.json()["generated_text"] == " one two"


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("Dimensions must be less than or equal to the model's embedding size (4)", "dimensions"),
        ("Model 'm' does not support Matryoshka embeddings", "dimensions"),
        ("Model 'm' only supports dimensions in range [1, 4], got 9.", "dimensions"),
        ("900 embedding tokens, which exceeds the pre-allocated encoder cache size 8", "Scale it"),
        (
            "Failed to apply Qwen2VLProcessor on data={'text': 'EngineDeadError secret'}",
            "processor",
        ),
        ("The min_p and logit_bias … are not yet supported with speculative decoding.", "min_p"),
        ("Multi-modal processor not available for text-only models", "takes no images"),
    ],
)
async def test_vllms_refusal_is_the_callers_mistake(vllm, script, caplog, error, cause):
    reply = await vllm.generate(script([], prompt="Go", then="fail", error=error), inputs="Go")
    assert (reply.status_code, cause in reply.text, "secret" in caplog.text) == (422, True, False)


async def test_more_top_logprobs_than_vllm_allows_is_the_callers_mistake(vllm, script):
    error = "Requested sample logprobs of 9, which is greater than max allowed: 5"
    script([], prompt="Go", then="fail", error=error)
    reply = await vllm.post("/v1/completions", json={"prompt": "Go", "logprobs": 5})
    assert (reply.status_code, "at most 5" in reply.text) == (400, True)


async def test_the_largest_values_that_vllm_takes_are_sent(vllm, script):
    played = script(COUNT, prompt="Go")
    fields = {"temperature": 2, "presence_penalty": -2, "min_new_tokens": 499, "seed": 2**64 - 1}
    assert (await vllm.generate(played, inputs="Go", **fields)).status_code == 200
    assert (await options_of(played))["seed"] == 2**63 - 1
