import pytest


async def test_tokenize_locates_each_token(gateway):
    assert (await gateway.post("/tokenize", json={"inputs": "Café two"})).json() == [
        {"id": 51, "text": "C", "start": 0, "stop": 1},
        {"id": 1939, "text": "af", "start": 1, "stop": 3},
        {"id": 2756, "text": "é", "start": 3, "stop": 4},
        {"id": 827, "text": " two", "start": 4, "stop": 8},
    ]


async def test_tokenize_can_answer_as_vllm_does(gateway):
    reply = await gateway.post("/tokenize", json={"prompt": "C two", "return_token_strs": True})
    counted = {"count": 2, "max_model_len": 8192, "tokens": [51, 827]}
    assert reply.json() == counted | {"token_strs": ["C", " two"]}
    messages = [{"role": "user", "content": "Hi"}]
    chat = (await gateway.post("/tokenize", json={"messages": messages})).json()
    assert (chat["tokens"], chat["count"]) == (chat["ids"], len(chat["ids"]))


async def test_tokenize_refuses_a_text_whose_list_would_take_gigabytes(gateway):
    reply = await gateway.post("/tokenize", json={"inputs": "a 1," * 1_000_000})
    assert "more than 200000 tokens" in reply.json()["error"]


async def test_detokenize_gives_back_a_chats_prompt(gateway):
    messages = [{"role": "user", "content": "Zürich 🦜"}]
    chat = (await gateway.post("/tokenize", json={"messages": messages})).json()
    reply = await gateway.post("/detokenize", json={"tokens": chat["ids"]})
    assert reply.json() == {"prompt": chat["prompt"]}


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [(None, "a list"), ([1.5], "whole numbers"), ([-1], "outside"), ([1] * 200_001, "limit")],
)
async def test_detokenize_refuses_what_is_not_a_list_of_ids(gateway, tokens, cause):
    reply = await gateway.post("/detokenize", json={"tokens": tokens})
    assert (reply.status_code, cause in reply.json()["error"]) == (422, True)
