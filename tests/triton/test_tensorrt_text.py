"""The habits of TensorRT-LLM's text models: ensemble, BLS and the LLM API."""

import asyncio

import pytest

from tests.chat.families import TOOLS, written
from tests.support.agents import ASK, agent_gateway
from tests.support.gateway import events_of, running_gateway, texts
from tests.support.tokenizers import ids

COUNT = " one two three four"


async def info_of(gateway):
    return (await gateway.get("/info")).json()["models"][0]


@pytest.mark.parametrize("model", ["bls", "ensemble"])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/generate", {"inputs": "Go"}),
        ("/generate_stream", {"inputs": "Go"}),
        ("/v1/completions", {"prompt": "Go", "max_tokens": 99, "stream": True}),
        ("/v1/completions", {"prompt": "Go", "max_tokens": 99}),
        ("/v2/models/ensemble/generate", {"text_input": "Go", "stream": True}),
    ],
)
async def test_a_reply_has_whole_characters_streamed_or_not(triton, script, model, route, body):
    script("日本語 🦜", prompt="Go")
    async with running_gateway(triton.address, model=model) as gateway:
        assert '"日本語 🦜"' in (await gateway.post(route, json=body)).text


async def test_info_and_the_log_say_why_a_wrapper_does_not_stream(triton, caplog):
    async with running_gateway(triton.address, model="bls") as gateway:
        info = await info_of(gateway)
    [warning] = info["warnings"]
    assert "streaming" not in info["abilities"]
    assert "decodes each token alone" in warning
    assert "set --model to the engine" in warning
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("model", "echo", "text"),
    [
        ("bls_old", "<|im_start|>Go , ", "Go 🦜"),
        ("bls_old", "Go , ", "Go 🦜"),
        ("bls_old", "Go, ", "Go 🦜"),
        ("bls_old_excluding", "", "Go 🦜"),
        ("bls_old", "go", None),
    ],
)
async def test_the_prompt_that_an_old_wrapper_repeats_never_reaches_the_client(
    triton, script, model, echo, text
):
    played = script("Go 🦜", prompt="<|im_start|>Go , ", echo=echo)
    async with running_gateway(triton.address, model=model) as gateway:
        reply = await gateway.generate(played, inputs="<|im_start|>Go , ", stream=True)
    if text:
        assert "".join(texts(events_of(reply))) == text
    else:
        assert (reply.status_code, "exclude_input_in_output" in reply.text) == (502, True)


@pytest.mark.parametrize("model", ["bls", "llmapi", "vllm_old"])
async def test_a_stop_that_is_a_special_token_is_obeyed_or_refused(triton, script, model):
    played = script(COUNT, prompt="Go")
    async with running_gateway(triton.address, model=model) as gateway:
        assert (await gateway.generate(played, inputs="Go", stop="<|im_end|>")).is_success
        reply = await gateway.generate(played, inputs="Go", stop=["x", "<|im_start|>"])
    if model == "bls":
        assert (await played.received())["stop_words"] == ["x", "<|im_start|>"]
    else:
        assert "The stop '<|im_start|>' is not supported" in reply.json()["error"]


@pytest.mark.slow
async def test_a_strict_call_that_cannot_be_corrected_is_never_returned(triton, script):
    tools = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
    async with agent_gateway(triton, script, model="llmapi") as gateway:

        async def reply_to(arguments, **fields):
            await gateway.says(written("hermes", [("weather", arguments)]), chat={"tools": tools})
            body = {"messages": ASK, "tools": tools} | fields
            return await gateway.post("/v1/chat/completions", json=body)

        assert (await reply_to({"city": "Oban"})).json()["choices"][0]["message"]["tool_calls"]
        for stream in (False, True):
            reply = await reply_to({"city": 5}, stream=stream)
            assert ("guide_violation" in reply.text, "tool_calls" in reply.text) == (True, False)


async def test_an_unstreamed_limit_is_seen_even_if_the_text_has_fewer_tokens(triton, script):
    played = script([*ids("t"), *ids("h"), *ids("e"), *ids("n")], prompt="Go")
    async with running_gateway(triton.address, model="bls") as gateway:
        result = (await gateway.generate(played, inputs="Go", max_tokens=3)).json()
    details = result["details"]
    assert (result["generated_text"], details["finish_reason"]) == ("the", "length")
    assert details["generated_tokens"] == 3


@pytest.mark.slow
async def test_an_unstreamed_reply_has_the_timeout_for_each_of_its_tokens(triton, script):
    async with running_gateway(triton.address, model="bls", token_timeout=0.5) as gateway:
        long = script(COUNT, prompt="Go", step_s=0.3)
        assert (await gateway.generate(long, inputs="Go")).json()["generated_text"] == COUNT
        stalled = script([], prompt="Go", then="hang")
        assert (await gateway.generate(stalled, inputs="Go", max_tokens=2)).status_code == 504


@pytest.mark.slow
async def test_an_unstreamed_reply_keeps_its_time_while_its_replica_drains(triton, script):
    async with running_gateway(triton.address, model="bls", token_timeout=0.5) as gateway:
        long = script(COUNT, prompt="Go", step_s=0.3)
        reply = asyncio.create_task(gateway.generate(long, inputs="Go"))
        await long.received()
        [replica] = gateway.model.fleet.replicas
        await replica.retire()
        assert (await reply).json()["generated_text"] == COUNT


async def test_bls_is_told_one_stop_and_so_does_not_end_on_a_mix_of_two(triton, script):
    played = script("one\ntwo three\nUser: four", prompt="Go")
    async with running_gateway(triton.address, model="bls_accumulating") as gateway:
        events = await gateway.events(played, inputs="Go", stop=["\nUser:", "\n\n"])
    assert "".join(texts(events)) == "one\ntwo three"
    assert (await played.received())["stop_words"] == ["\nUser:"]


async def test_bls_is_told_every_end_id_beside_its_one_stop(triton, script):
    played = script(COUNT, prompt="Go")
    async with running_gateway(triton.address, model="bls", eos_token_ids=[1, 0]) as gateway:
        await gateway.events(played, inputs="Go", stop=["x", "y"])
    [stop, *ends] = (await played.received())["stop_words"]
    assert (stop, len(ends)) == ("x", 2)


@pytest.mark.parametrize(("model", "has_guides"), [("bls", True), ("bls_unguided", False)])
async def test_a_wrapper_has_guides_only_if_its_engine_has(triton, script, model, has_guides):
    played = script(COUNT, prompt="Go")
    async with running_gateway(triton.address, model=model) as gateway:
        assert ("grammar" in (await info_of(gateway))["abilities"]) == has_guides
        reply = await gateway.generate(
            played, inputs="Go", grammar={"type": "regex", "value": ".*"}
        )
    assert reply.status_code == (200 if has_guides else 422)
    assert has_guides or "does not set guided_decoding_backend" in reply.text


async def test_an_llm_api_without_the_fix_is_not_asked_to_stream(triton, script, caplog):
    played = script(COUNT, prompt="Go")
    async with running_gateway(triton.address, model="llmapi_unfixed") as gateway:
        assert "".join(texts(await gateway.events(played, inputs="Go"))) == COUNT
        info = await info_of(gateway)
        refusal = await gateway.generate(played, inputs="Go", presence_penalty=1)
    assert (await played.received())["streaming"] == [False]
    assert info["abilities"] == ["sampling"]
    assert "ignores it" in refusal.json()["error"]
    [warning] = info["warnings"]
    assert "--llmapi-streaming-fixed" in warning
    assert warning in caplog.text


async def test_an_llm_api_that_was_mended_by_hand_streams(triton, script):
    played = script(COUNT, prompt="Go")
    async with running_gateway(
        triton.address, model="llmapi_mended", llmapi_streaming_fixed=True
    ) as gateway:
        assert texts(await gateway.events(played, inputs="Go")) == [
            " one",
            " two",
            " three",
            " four",
        ]
        assert (await info_of(gateway))["warnings"] == []
