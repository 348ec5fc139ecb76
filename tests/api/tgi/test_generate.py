import asyncio

import pytest

from tests.support.gateway import events_of, running_gateway, texts
from tests.support.tokenizers import folder, ids
from tests.support.triton import eventually

COUNT = " one two three four five six"


async def test_a_stream_has_one_event_a_token_and_sums_up_in_the_last(gateway, script):
    reply = await gateway.generate(script(COUNT), stop=" two three", stream=True)
    assert reply.headers["x-accel-buffering"] == "no"
    assert reply.text.startswith(
        'data: {"index":1,"token":{"id":582,"text":" one","logprob":null,"special":false},'
        '"generated_text":null,"details":null}\n\n'
    )
    events = events_of(reply)
    assert texts(events) == [" one", "", ""]
    assert events[-1]["generated_text"] == " one"
    assert events[-1]["details"] == {
        "finish_reason": "stop_sequence",
        "matched_stop": " two three",
        "generated_tokens": 3,
        "input_length": 2,
        "seed": None,
        "prefill": [],
        "tokens": [],
    }


async def test_the_end_of_text_is_one_more_event_and_is_not_counted(gateway, script):
    *_, last = await gateway.events(script(" one two"))
    assert last["token"] == {"id": 2, "text": "", "logprob": None, "special": True}
    assert (last["details"]["finish_reason"], last["details"]["generated_tokens"]) == (
        "eos_token",
        2,
    )


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": "Count:", "parameters": {"max_new_tokens": 40, "stop": [" three"]}},
        {"prompt": "Count:", "max_tokens": 40.0, "stop": " three", "parameters": None},
        {"text_input": "Count:", "stop_words": ["", " three"], "seed": None, "bad_words": ""},
        {"inputs": ids("Count:"), "stop_token_ids": ids(" three"), "model": "tensorrt_llm"},
        {"inputs": "Count:", "stop_sequences": [" three"], "best_of": 1, "typical_p": 0.95},
        {"inputs": "Well. Count:", "stop": " three", "truncate": 2, "watermark": False},
    ],
)
async def test_each_spelling_of_a_request_means_the_same(gateway, script, body):
    script(COUNT, prompt=ids(" Count:") if "truncate" in body else "Count:")
    assert (await gateway.post("/generate", json=body)).json()["generated_text"] == " one two"


async def test_the_other_routes_differ_only_in_their_wrapping(gateway, script):
    body = {"inputs": script(COUNT).prompt}
    result = (await gateway.post("/generate", json=body)).json()
    assert (await gateway.post("/", json=body)).json() == [result]
    last = events_of(await gateway.post("/generate_stream", json=body))[-1]
    assert (last["generated_text"], last["details"]) == (COUNT, result["details"])


async def test_a_body_is_json_whatever_its_type_and_mark_say(gateway, script):
    body = f'\ufeff{{"inputs": {script(COUNT).prompt}}}\r\n'.encode()
    reply = await gateway.post("/generate", content=body, headers={"content-type": "text/plain"})
    assert reply.json()["generated_text"] == COUNT


async def test_no_text_can_break_an_event(gateway, script):
    text = "a\u2028b\u2029c\u0085d\r\n\ndata: e"
    assert "".join(texts(await gateway.events(script(text)))) == text


@pytest.mark.parametrize("prompt", ["Say:", ids("Say:")])
async def test_full_text_starts_with_the_prompt(gateway, script, prompt):
    reply = await gateway.generate(
        script(" hi", prompt="Say:"), inputs=prompt, return_full_text=True
    )
    assert reply.json()["generated_text"] == "Say: hi"


async def test_each_member_of_a_batch_keeps_its_own_limit(gateway, script):
    prompt = script(COUNT, honours_limit=False, burst=3).prompt
    members = [
        {"inputs": prompt, "max_tokens": 1},
        {"inputs": prompt},
        {"inputs": prompt, "max_tokens": 40},
    ]
    body, expected = (
        {"requests": members, "max_new_tokens": 4},
        [" one", " one two three four", COUNT],
    )

    results = (await gateway.post("/generate", json=body)).json()["results"]
    assert [r["generated_text"] for r in results] == expected
    assert [r["details"]["finish_reason"] for r in results] == ["length", "length", "eos_token"]
    events = events_of(await gateway.post("/generate", json=body | {"stream": True}))
    assert ["".join(texts(e for e in events if e["request"] == n)) for n in range(3)] == expected


async def test_one_members_failure_leaves_the_others_running(gateway, script):
    failing, running = script([], then="fail"), script(COUNT, gate_at=0)
    requests = [{"inputs": failing.prompt}, {"inputs": running.prompt}]
    stream = gateway.follow(failing, requests=requests)
    await stream.reaches(1)
    running.open_gate()
    first, *_, last = await stream
    reply = await gateway.post("/generate", json={"requests": requests})
    failed, finished = reply.json()["results"]
    assert (failed["code"], finished["generated_text"]) == ("backend_error", COUNT)
    assert (first["request"], first["code"]) == (0, "backend_error")
    assert (last["request"], last["generated_text"]) == (1, COUNT)


async def test_an_invalid_member_refuses_the_call_before_anything_runs(gateway, script):
    good = script(COUNT)
    reply = await gateway.post(
        "/generate", json={"requests": [{"inputs": good.prompt}, {"inputs": ""}]}
    )
    assert reply.status_code == 422
    assert reply.json()["error"].startswith("requests[1]: The prompt is empty")
    await gateway.generate(script(COUNT))
    assert good.journal() == []


async def test_any_of_a_models_end_ids_ends_the_text(triton, script):
    tokens = [*ids(" one"), 0, *ids(" two"), 2, *ids(" three")]
    async with running_gateway(triton.address, eos_token_ids=[0, 1]) as gateway:
        played = script(tokens)
        *_, last = await gateway.events(played, skip_special_tokens=False)
        assert (last["token"]["id"], last["generated_text"]) == (0, " one")
        assert (last["details"]["finish_reason"], last["details"]["generated_tokens"]) == (
            "eos_token",
            1,
        )
        inputs = await played.received()
        assert (inputs["end_id"], inputs["stop_words_list"]) == ([2], [0, 1, 1, 2])

        assert (await gateway.generate(script(tokens, honours_stops=False))).json()[
            "code"
        ] == "stop_overrun"
        assert (await gateway.generate(played, min_new_tokens=2)).json()[
            "generated_text"
        ] == " one two"
        reply = await gateway.generate(played, ignore_eos=True, max_tokens=5)
        assert reply.json()["generated_text"] == " one two three"
        assert not {"end_id", "stop_words_list"} & (await played.received()).keys()


async def test_an_engine_that_ends_at_a_limit_of_its_own_finishes_with_length(gateway, script):
    *_, last = await gateway.events(script(" one two", then="cut"), stop=" two three")
    assert (last["index"], last["generated_text"]) == (2, " one two")
    assert last["details"]["finish_reason"] == "length"


async def test_the_default_limit_is_1024_or_the_room_left(gateway, script):
    for prompt, limit in ([100] * 10, 1024), ([100] * 8000, 192):
        played = script(COUNT, prompt=prompt)
        await gateway.generate(played)
        assert (await played.received())["request_output_len"] == [limit]


@pytest.mark.slow
async def test_truncating_keeps_the_bos_and_the_end_of_any_prompt(triton, script):
    async with running_gateway(triton.address, tokenizer=str(folder("mistral"))) as gateway:
        played = script([624], prompt=[1, 624, 989])
        body = {"inputs": "word " * 800_000 + "one two", "truncate": 3}
        assert (await gateway.generate(played, **body)).json()["generated_text"] == " one"


async def test_a_silent_stream_gets_comments_and_with_them_its_headers(
    gateway, script, monkeypatch
):
    monkeypatch.setattr("gateway.api.common.streamed_reply.KEEP_ALIVE_AFTER_S", 0.05)
    played = script(" one", gate_at=0)
    stream = gateway.follow(played)
    await eventually(lambda: stream.lines[:2] == [": waiting", ""])
    played.open_gate()
    assert (await stream)[-1]["generated_text"] == " one"


async def test_a_callers_request_id_is_kept_but_cannot_reach_anothers_generation(gateway, script):
    played, headers = script(COUNT), {"x-request-id": "12-trace"}
    body = {"inputs": played.prompt}
    replies = await asyncio.gather(
        *(gateway.post("/", json=body, headers=headers) for _ in range(2))
    )
    assert [reply.headers["x-request-id"] for reply in replies] == ["12-trace"] * 2
    first, second = {entry["id"] for entry in played.journal()}
    assert all(name[0].isalpha() and name.endswith("12-trace") for name in (first, second))

    reply = await gateway.get("/nowhere", headers={"x-request-id": "<b>not plain"})
    assert (reply.status_code, reply.headers["x-request-id"].isalnum()) == (404, True)
