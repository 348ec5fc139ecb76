async def test_tokenize_locates_each_token(gateway):
    assert (await gateway.post("/tokenize", json={"inputs": "Café two"})).json() == [
        {"id": 51, "text": "C", "start": 0, "stop": 1},
        {"id": 1939, "text": "af", "start": 1, "stop": 3},
        {"id": 2756, "text": "é", "start": 3, "stop": 4},
        {"id": 827, "text": " two", "start": 4, "stop": 8},
    ]


async def test_tokenize_refuses_a_text_whose_list_would_take_gigabytes(gateway):
    reply = await gateway.post("/tokenize", json={"inputs": "a 1," * 1_000_000})
    assert "more than 200000 tokens" in reply.json()["error"]
