"""vLLM's fields that return token ids, and that choose the side from which a prompt is cut."""

import pytest

from tests.support.gateway import events_of, running_gateway
from tests.support.tokenizers import folder, ids, tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
EOS, TEXT = 2, " one 🦜 two three"


async def bodies_of(gateway, route, **body):
    reply = await gateway.post(route, json=body)
    return events_of(reply) if body.get("stream") else [reply.json()]


@pytest.mark.parametrize("model", ["tensorrt_llm", "vllm"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [*ids(TEXT), EOS]),
        ({"stop": " three four"}, [*ids(TEXT), EOS]),
        ({"stop": " two"}, ids(" one 🦜 two")),
        ({"max_tokens": 2}, ids(TEXT)[:2]),
    ],
)
async def test_return_token_ids_lists_the_prompt_once_and_every_generated_token(
    triton, script, model, stream, fields, expected
):
    fields = fields | {"return_token_ids": True, "stream": stream}
    async with running_gateway(triton.address, model=model) as gateway:
        shown = (await gateway.post("/tokenize", json={"messages": HELLO})).json()
        script(TEXT, prompt=shown["prompt"])
        chat = await bodies_of(gateway, "/v1/chat/completions", messages=HELLO, **fields)
        text = await bodies_of(gateway, "/v1/completions", prompt=shown["prompt"], **fields)
    choices = [[body["choices"][0] for body in bodies] for bodies in (chat, text)]
    for its_choices, holders in zip(choices, (chat, choices[1]), strict=True):
        assert [i for choice in its_choices for i in choice.get("token_ids", [])] == expected
        prompts = [holder.get("prompt_token_ids") for holder in holders]
        assert prompts == [shown["ids"], *[None] * (len(holders) - 1)]


async def test_a_backend_with_no_ids_refuses_to_return_them(triton):
    async with running_gateway(triton.address, model="llmapi") as gateway:
        reply = await gateway.post(
            "/v1/completions", json={"prompt": "a", "return_token_ids": True}
        )
    assert "return_token_ids is not supported by this model" in reply.text


async def test_return_tokens_as_token_ids_names_each_token_in_logprobs_by_its_id(triton, script):
    async with running_gateway(triton.address, model="vllm") as gateway:
        prompt = (await gateway.post("/tokenize", json={"messages": HELLO})).json()["prompt"]
        script(" one two", prompt=prompt)
        by_id = {"return_tokens_as_token_ids": True}
        [text] = await bodies_of(gateway, "/v1/completions", prompt=prompt, logprobs=1, **by_id)
        [chat] = await bodies_of(
            gateway, "/v1/chat/completions", messages=HELLO, logprobs=True, top_logprobs=1, **by_id
        )
    names = [f"token_id:{token_id}" for token_id in ids(" one two")]
    scores = text["choices"][0]["logprobs"]
    assert (scores["tokens"], scores["text_offset"]) == (names, [0, 4])
    assert list(scores["top_logprobs"][0]) == ["token_id:1001", names[0]]
    first, _ = chat["choices"][0]["logprobs"]["content"]
    assert (first["token"], bytes(first["bytes"])) == (names[0], b" one")
    assert first["top_logprobs"][0]["token"] == "token_id:1001"


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [1, 200_000])
@pytest.mark.parametrize(("side", "kept"), [("left", "y z"), ("right", "a b")])
async def test_truncation_side_chooses_the_end_that_is_cut(triton, repeats, side, kept):
    body = {"prompt": "a b" + " m" * repeats + " y z", "return_token_ids": True}
    body |= {"truncate_prompt_tokens": 3, "truncation_side": side}
    async with running_gateway(triton.address, tokenizer=str(folder("mistral"))) as gateway:
        [reply] = await bodies_of(gateway, "/v1/completions", **body)
    assert reply["choices"][0]["prompt_token_ids"] == tokenizer("mistral").encode_prompt(kept)
