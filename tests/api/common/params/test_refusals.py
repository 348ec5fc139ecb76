import json

import pytest

from gateway.tokenizer.encoder import Encoder
from tests.support.gateway import running_gateway


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("", "not valid JSON"),
        ('{"inputs": "a",}', "not valid JSON"),
        ('{"inputs": "\\ud800"}', "surrogate"),
        ('{"inputs": "a", "temperature": NaN}', "not valid JSON"),
        ("[]", "JSON object"),
        (f'{{"inputs": {nested(64)}}}', "nested more than 64"),
        pytest.param(nested(100_000), "nested more than 64", id="very deep"),
        ({"stop": [[]] * 250_000}, "more than 250000 arrays and objects"),
        ({"grammar": dict.fromkeys(range(250_000))}, "more than 250000 keys"),
        ({"stop": [1] * 2_000_001}, "more than 2000000 values"),
        ("{}", "inputs is required"),
        ({"inputs": ""}, "prompt is empty"),
        ({"inputs": []}, "prompt is empty"),
        ({"inputs": ["a", "b"]}, "several prompts go in requests"),
        ({"inputs": [49152]}, "id 49152, outside the vocabulary"),
        ({"inputs": [5, True]}, "whole numbers"),
        ({"inputs": [1, None, 3], "truncate": 1, "return_full_text": True}, "whole numbers"),
        ({"stop": 5}, "a string or a list"),
        ({"parameters": {"requests": []}}, "belongs at the top"),
        ({"inputs": [-1]}, "id -1, outside the vocabulary"),
        (
            {"inputs": [5] * 8192},
            "takes 8191 input tokens (its context is 8192), and the prompt has 8192",
        ),
        (
            {"max_tokens": 8192},
            "1 tokens and 8192 new ones do not fit in this model's 8192",
        ),
        ({"max_tokens": 0}, "max_tokens: input should be greater than or equal to 1"),
        ({"max_tokens": 2**31}, "2147483647"),
        ({"max_tokens": True}, "valid integer"),
        ({"max_tokens": 1.5}, "valid integer"),
        (
            {"max_tokens": 5, "parameters": {"max_new_tokens": 6}},
            "two different values for max_tokens and max_new_tokens",
        ),
        ({"max_tokens": 5, "min_new_tokens": 6}, "min_new_tokens (6) is over"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 1e39}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"stop": ["a"] * 64, "stop_token_ids": [5]}, "65 stops"),
        ({"stop": "é" * 513}, "stop[0]: must have at most 1024 bytes"),
        ({"stop_token_sequences": [[5] * 1025]}, "at most 1024"),
        ({"stop_token_sequences": [[5, 10**6]]}, "outside the vocabulary"),
        ({"parameters": {"temprature": 1}}, "'temprature'. The nearest known one is temperature"),
        ({"parameters": []}, "parameters must be an object"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"watermark": True}, "watermark is not supported"),
        ({"typical_p": 0.5, "do_sample": True}, "typical_p is not supported"),
        ({"requests": [{}, {"inputs": [5] * 8192}]}, "requests[1]: The prompt is too long"),
        ({"requests": [{"max_tokens": 8191, "inputs": [5, 5]}]}, "requests[0]: The prompt is too"),
        ({"requests": []}, "1 to 256"),
        ({"requests": [{}] * 257}, "1 to 256"),
        ({"requests": ["a"]}, "requests[0]: Give an object"),
        ({"requests": [{"stream": True}]}, "stream applies to the whole batch"),
    ],
)
async def test_a_bad_request_is_refused_with_its_cause(gateway, body, cause):
    content = body if isinstance(body, str) else json.dumps({"inputs": "a"} | body)
    reply = await gateway.post("/generate", content=content)
    error = reply.json()
    assert (reply.status_code, error["code"], error["error_type"]) == (
        422,
        "invalid_request",
        "validation",
    )
    assert cause in error["error"]


async def test_a_request_at_every_limit_is_taken(gateway, script):
    stops = [f"{n:02}" + "[" * 1022 for n in range(64)]
    reply = await gateway.generate(
        script(" ok", prompt=[5] * 8191), stop=stops, seed=2**64 - 1, do_sample=True
    )
    assert reply.json()["generated_text"] == " ok"
    reply = await gateway.post(
        "/generate", json={"requests": [{"inputs": script(" ok").prompt}] * 256}
    )
    assert [result["generated_text"] for result in reply.json()["results"]] == [" ok"] * 256


async def test_an_unknown_model_is_refused_with_the_known_one(triton):
    async with running_gateway(triton.address, served_name=["small", "tiny"]) as gateway:
        reply = await gateway.post("/generate", json={"inputs": "a", "model": "big"})
        assert (reply.status_code, reply.json()["code"]) == (404, "unknown_model")
        assert "'small'" in reply.json()["error"]
        assert (await gateway.get("/health?model=tiny")).status_code == 200
        assert (await gateway.get("/health?model=big")).status_code == 404


async def test_a_huge_prompt_is_refused_without_tokenizing_it_all(gateway, monkeypatch):
    sizes, encode = [], Encoder.encode

    def counting(encoder, text, **options):
        sizes.append(len(text))
        return encode(encoder, text, **options)

    monkeypatch.setattr(Encoder, "encode", counting)
    reply = await gateway.post("/generate", json={"inputs": "word " * 800_000})
    assert "The prompt is too long" in reply.json()["error"]
    assert 0 < sum(sizes) < 100_000
