import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from gateway.chat.prompt.images import NOT_TEXT
from tests.chat.families import ARGUMENTS, BOTH, WEATHER
from tests.support.agents import (
    ASK,
    CHAT_TOOLS,
    MESSAGES_TOOLS,
    THINKS_AND_CALLS,
    agent_gateway,
    typed_events,
)

pytestmark = pytest.mark.slow

EVENT = TypeAdapter(RawMessageStreamEvent)
WITH_TOOLS = {"tools": CHAT_TOOLS}


@pytest.fixture(scope="module")
async def agent(triton, repository):
    async with agent_gateway(triton, repository.script, max_total_tokens=400) as gateway:
        yield gateway


def sdk(gateway, key="none"):
    return anthropic.AsyncAnthropic(base_url=gateway.url, api_key=key, max_retries=0).messages


def without_ids(message):
    content = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return content, message.stop_reason, message.stop_sequence, message.usage


async def reply_to(gateway, messages=ASK, max_tokens=200, **fields):
    """Get a `/v1/messages` reply, and check that it fits the SDK's types and streams the same."""
    body = {"model": gateway.model.names[0], "messages": messages, "max_tokens": max_tokens}
    answer = await gateway.post("/v1/messages", json=body | fields)
    assert answer.status_code == 200, answer.text
    whole = Message.model_validate(answer.json())
    for event in await events_for(gateway, **body, **fields):
        EVENT.validate_python(event)
    async with sdk(gateway).stream(**body, extra_body=fields) as stream:
        streamed = await stream.get_final_message()
    assert without_ids(streamed) == without_ids(whole)
    return streamed


async def events_for(gateway, **fields):
    body = {"messages": ASK, "stream": True} | fields
    return typed_events(await gateway.post("/v1/messages", json=body))


@pytest.mark.parametrize("model", ["tensorrt_llm", "vllm", "llmapi"])
@pytest.mark.parametrize("streams_arguments", [False, True])
async def test_the_sdk_completes_a_two_turn_tool_conversation_with_thinking(
    triton, script, model, streams_arguments
):
    flags = {"model": model, "stream_tool_arguments": streams_arguments}
    fields = {"tools": MESSAGES_TOOLS, "thinking": {"type": "adaptive"}}
    async with agent_gateway(triton, script, **flags) as gateway:
        await gateway.says(THINKS_AND_CALLS, chat=WITH_TOOLS)
        first = await reply_to(gateway, **fields)
        thinking, text, *calls = first.content
        assert (thinking.thinking, text.text) == ("A city.", "Let me see.")
        assert thinking.signature
        assert [(c.name, c.input) for c in calls] == [
            ("weather", json.loads(ARGUMENTS)),
            ("time", {}),
        ]
        assert first.stop_reason == "tool_use"

        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Fine"} for c in calls]
        turn = {"role": "assistant", "content": [block.to_dict() for block in first.content]}
        chat_calls = [
            {"id": c.id, "function": {"name": c.name, "arguments": c.input}} for c in calls
        ]
        its_turn = {"reasoning": thinking.thinking, "content": text.text, "tool_calls": chat_calls}
        in_chat = [*ASK, {"role": "assistant"} | its_turn]
        in_chat += [{"role": "tool", "tool_call_id": c.id, "content": "Fine"} for c in calls]
        await gateway.says("<think>Good.</think>It is fine.", in_chat, WITH_TOOLS)
        second = await reply_to(
            gateway, [*ASK, turn, {"role": "user", "content": results}], **fields
        )
    assert (second.content[1].text, second.stop_reason) == ("It is fine.", "end_turn")


async def test_events_come_in_anthropics_order(agent):
    await agent.says("<think>Hm</think>Yes")
    events = await events_for(agent)
    assert [event.get("delta", {}).get("type", event["type"]) for event in events] == [
        "message_start",
        *("content_block_start", "thinking_delta", "thinking_delta"),
        *("signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


async def test_the_matched_stop_is_named_and_never_matches_in_thinking(agent):
    await agent.says("<think>one END</think>two END three")
    reply = await reply_to(agent, stop_sequences=["never", " END"])
    assert (reply.content[0].thinking, reply.content[1].text) == ("one END", "two")
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", " END")


async def test_a_limit_over_the_room_left_is_clamped_and_reported_as_the_context(agent):
    await agent.says(" one" * 500)
    short = await reply_to(agent, max_tokens=3)
    assert (short.stop_reason, short.usage.output_tokens) == ("max_tokens", 3)
    long = await reply_to(agent, max_tokens=32000)
    assert long.stop_reason == "model_context_window_exceeded"
    assert long.usage.input_tokens + long.usage.output_tokens == 400


async def test_a_budget_ends_the_thinking_and_disabled_prevents_it(agent):
    kept = "<think>A city"
    budget = len(agent.model.tokenizer.encode(kept))
    await agent.says(f"{kept} and more</think>")
    await agent.says("Fine", after=[kept, "\n</think>\n\n"])
    reply = await reply_to(agent, thinking={"type": "enabled", "budget_tokens": budget})
    assert (reply.content[0].thinking, reply.content[1].text) == ("A city", "Fine")
    assert reply.usage.output_tokens_details.thinking_tokens == budget
    await agent.says("At once", chat={"reasoning_effort": "none"})
    [block] = (await reply_to(agent, thinking={"type": "disabled"})).content
    assert block.text == "At once"


async def test_a_prefill_is_continued(agent):
    messages = [*ASK, {"role": "assistant", "content": "It is"}]
    await agent.says(" sunny", messages, {"continue_final_message": True})
    assert (await reply_to(agent, messages)).content[0].text == " sunny"


async def test_structured_output_and_a_forced_call_are_guided(agent):
    off, in_chat = {"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}
    guided = agent.model.tokenizer.encode(ARGUMENTS)
    await agent.says("Unguided", chat=in_chat, guided_tokens=guided)
    config = {"format": {"type": "json_schema", "schema": WEATHER}}
    assert (await reply_to(agent, output_config=config, **off)).content[0].text == ARGUMENTS
    await agent.says("Unguided", chat=in_chat | WITH_TOOLS, guided_tokens=guided)
    choice = {"type": "tool", "name": "weather"}
    [call] = (await reply_to(agent, tools=MESSAGES_TOOLS, tool_choice=choice, **off)).content
    assert (call.name, call.input) == ("weather", json.loads(ARGUMENTS))


async def test_parallel_calls_can_be_disabled_and_a_number_keeps_its_digits(agent):
    await agent.says(
        BOTH["hermes"].replace('"Zürich 🦜"', "0.12345678901234567890"), chat=WITH_TOOLS
    )
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    body = {"messages": ASK, "tools": MESSAGES_TOOLS, "tool_choice": choice}
    reply = await agent.post("/v1/messages", json=body)
    assert len(reply.json()["content"]) == 1
    assert "0.12345678901234567890" in reply.text


@pytest.mark.parametrize("words", [500, 30_000])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_full_context_has_anthropics_wording_and_the_true_count(agent, words, stream):
    request = {"model": "tensorrt_llm", "messages": [{"role": "user", "content": " one" * words}]}
    tokens = (await sdk(agent).count_tokens(**request)).input_tokens
    assert tokens == len(await agent.chat_ids(request["messages"]))
    with pytest.raises(anthropic.BadRequestError) as error:
        await sdk(agent).create(**request, max_tokens=10, stream=stream)
    assert error.value.body["error"]["type"] == "invalid_request_error"
    assert (
        error.value.body["error"]["message"] == f"prompt is too long: {tokens} tokens > 399 maximum"
    )


async def test_a_backends_own_limit_has_that_wording_too(agent):
    await agent.says("", then="fail", error="Prompt length exceeds maximum input length (7)")
    error = (await agent.post("/v1/messages", json={"messages": ASK})).json()["error"]
    tokens = len(await agent.chat_ids(ASK))
    assert error["message"] == f"prompt is too long: {tokens} tokens > 7 maximum"


@pytest.mark.parametrize(
    ("behaviour", "code"), [({"honours_stops": False}, "stop_overrun"), ({}, "backend_error")]
)
async def test_a_failure_in_mid_stream_is_an_error_event_and_no_ending(agent, behaviour, code):
    # Reasoning is turned off, because only then is the stop string sent to the backend.
    await agent.says(
        "Hi one two three", chat={"reasoning_effort": "none"}, then="fail", **behaviour
    )
    fields = {"thinking": {"type": "disabled"}, "stop_sequences": [" two"] if behaviour else []}
    *_, before, last = await events_for(agent, **fields)
    assert before["type"] == "content_block_delta"
    assert (last["type"], last["error"]["type"], last["error"]["code"]) == (
        "error",
        "api_error",
        code,
    )
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        async with sdk(agent).stream(
            model="tensorrt_llm", messages=ASK, max_tokens=9, **fields
        ) as s:
            await s.get_final_message()


async def test_a_streamed_call_that_breaks_off_is_not_offered_to_be_run(triton, script):
    async with agent_gateway(triton, script, stream_tool_arguments=True) as gateway:
        await gateway.says(BOTH["hermes"], chat=WITH_TOOLS)
        events = await events_for(gateway, tools=MESSAGES_TOOLS, stop_sequences=["rich"])
        assert [event["type"] for event in events[-2:]] == ["content_block_delta", "error"]
        *_, stop, delta, _ = await events_for(gateway, tools=MESSAGES_TOOLS, max_tokens=22)
    assert (stop["type"], delta["delta"]["stop_reason"]) == ("content_block_stop", "max_tokens")


async def test_an_image_in_a_tools_result_does_not_end_the_conversation(agent):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}
    await agent.says("No image", [{"role": "tool", "tool_call_id": "a", "content": NOT_TEXT}])
    assert (await reply_to(agent, **user(result))).content[0].text == "No image"


async def test_the_sdks_key_is_taken_and_errors_have_its_types(triton, script):
    async with agent_gateway(triton, script, api_key=["sesame"]) as gateway:
        request = {"model": "tensorrt_llm", "messages": ASK}
        assert (await sdk(gateway, "sesame").count_tokens(**request)).input_tokens
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            await sdk(gateway, "sesam").count_tokens(**request)
        with pytest.raises(anthropic.NotFoundError, match=r"This gateway serves.*not_found_error"):
            await sdk(gateway, "sesame").count_tokens(**request | {"model": "claude"})
        with pytest.raises(anthropic.NotFoundError, match=r"POST goes to.*not_found_error"):
            await sdk(gateway, "sesame").batches.list()


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def assistant(*blocks):
    return {"messages": [*ASK, {"role": "assistant", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": None}, "messages is required"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0]"),
        ({"messages": [{"role": "assistant", "content": ""}]}, "messages has no content"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (
            user({"type": "image", "source": {}}),
            "messages[0].content[0] must be an image whose source",
        ),
        (user({"type": "tool_result", "content": "a"}), "content[0].tool_use_id"),
        (assistant({"type": "tool_use", "id": "a", "name": "f", "input": "{}"}), "messages[1]"),
        ({"system": [{"type": "text"}]}, "system[0]"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"tools": CHAT_TOOLS}, "tools[0] needs a name"),
        ({"tools": MESSAGES_TOOLS * 200}, "tools"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "any"}}, "no tools"),
        ({"tool_choice": {"type": "any"}, "tools": [{"type": "bash_20250124"}]}, "built-in"),
        (user("a bare string"), "messages[0].content[0] must be like"),
        ({"thinking": {"type": "enabled", "budget_tokens": -2}}, "thinking.budget_tokens"),
        ({"thinking": {"budget_tokens": "many"}}, "thinking.budget_tokens"),
        ({"output_config": {"format": {"type": "xml"}}}, "output_config.format"),
        ({"response_format": {"type": "json_object"}}, "output_config.format"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"n": 2}, "n is not supported"),
    ],
)
async def test_bad_input_is_refused_by_name(agent, fields, named):
    for route in "/v1/messages", "/v1/messages?beta=true":
        reply = await agent.post(route, json={"messages": ASK} | fields)
        assert (reply.status_code, reply.json()["type"]) == (400, "error")
        assert named in reply.json()["error"]["message"]


async def test_the_sdk_finds_the_id_of_a_request_that_failed(gateway):
    sdk = anthropic.AsyncAnthropic(base_url=gateway.url, api_key="none")
    with pytest.raises(anthropic.NotFoundError) as raised:
        await sdk.messages.create(model="typo", messages=ASK, max_tokens=1)
    assert raised.value.request_id == raised.value.response.headers["x-request-id"]
