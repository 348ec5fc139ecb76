import asyncio
from typing import Literal

import openai
import pydantic
import pytest

MODEL = "tensorrt_llm"
HELLO = [{"role": "user", "content": "Hello"}]


async def test_the_sync_sdk_and_its_stream_helper(gateway, script):
    played = script("Hi there.\nUser: more", prompt=await gateway.chat_ids(HELLO))
    request = {"model": MODEL, "messages": HELLO, "stop": "\nUser:", "n": 2, "logprobs": True}

    def chat():
        with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
            with client.chat.completions.stream(
                **request, stream_options={"include_usage": True}
            ) as stream:
                streamed = stream.get_final_completion()
            return streamed, client.chat.completions.create(**request)

    for completion in await asyncio.to_thread(chat):
        assert completion.usage.completion_tokens == 12
        assert [choice.index for choice in completion.choices] == [0, 1]
        for choice in completion.choices:
            assert (choice.message.role, choice.message.content, choice.finish_reason) == (
                "assistant",
                "Hi there.",
                "stop",
            )
            assert [(t.token, t.logprob) for t in choice.logprobs.content[:2]] == [
                ("Hi", -0.125),
                (" there", -0.25),
            ]
    assert (await played.received())["request_output_len"] == [8192 - len(played.prompt)]


async def test_all_choices_open_in_order_whichever_speaks_first(gateway, script):
    prompt = await gateway.chat_ids(HELLO)
    played = script("Hi", prompt=prompt, gate_at=0, afterwards={"gate_at": None})
    stream = await gateway.sdk.chat.completions.create(
        model=MODEL, messages=HELLO, n=3, stream=True
    )
    played.open_gate()
    choices = [chunk.choices[0] async for chunk in stream]
    assert [(c.index, c.delta.role) for c in choices[:3]] == [(n, "assistant") for n in range(3)]


async def test_the_role_waits_for_the_first_token_so_an_early_error_has_its_status(gateway, script):
    script(
        [], prompt=await gateway.chat_ids(HELLO), then="fail", error="Exceeds maximum queue size"
    )
    with pytest.raises(openai.RateLimitError):
        await gateway.sdk.chat.completions.create(model=MODEL, messages=HELLO, stream=True)


async def test_max_completion_tokens_wins_and_gives_length(gateway, script):
    script("Hi there.", prompt=await gateway.chat_ids(HELLO))
    request = {"model": MODEL, "messages": HELLO, "max_tokens": 9, "max_completion_tokens": 1}
    chunks = [
        c.choices[0]
        async for c in await gateway.sdk.chat.completions.create(**request, stream=True)
    ]
    assert [(c.delta.role, c.delta.content, c.finish_reason) for c in chunks] == [
        ("assistant", "", None),
        (None, "Hi", None),
        (None, None, "length"),
    ]


async def test_text_parts_and_the_developer_role_reach_the_template(gateway):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    assert (await gateway.post("/tokenize", json={"messages": messages})).json()["prompt"] == (
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\na\nb<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "at least 1"),
        ({"messages": [{"role": "user", "text": "a"}]}, "no content"),
        ({"messages": [{"content": "a"}]}, "role"),
        ({"messages": [{"role": "user", "content": 5}]}, "content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "image_url",
        ),
        ({"logprobs": True, "top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "ignores tools"),
        ({"tools": [{"function": {"name": "f"}}], "tool_choice": "required"}, "ignores tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"name": "f"}]}, r"tools\[0\]"),
    ],
)
async def test_a_chat_that_cannot_be_honoured_is_refused_by_name(gateway, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        await gateway.sdk.chat.completions.create(**{"model": MODEL, "messages": HELLO} | fields)


class Capital(pydantic.BaseModel):
    city: Literal["Rome", "Paris"]
    is_big: bool


async def test_parse_gives_a_pydantic_model_from_the_real_model(demo):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = await demo.sdk.chat.completions.parse(
        model="cpu_llm", messages=messages, response_format=Capital, temperature=0
    )
    assert reply.choices[0].message.parsed.city == "Paris"
