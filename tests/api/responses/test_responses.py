import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from openresponses_types.types import ResponseResource
from pydantic import TypeAdapter

from gateway.chat.prompt.images import NOT_TEXT
from tests.chat.families import ARGUMENTS, BOTH, CALLS, TOOLS, WEATHER, written
from tests.support.agents import ASK, RESPONSES_TOOLS, THINKS_AND_CALLS, agent_gateway, typed_events
from tests.support.gateway import running_gateway
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

EVENT = TypeAdapter(ResponseStreamEvent)
WITH_TOOLS = {"tools": TOOLS}


@pytest.fixture(scope="module")
async def agent(triton, repository):
    async with agent_gateway(triton, repository.script, max_total_tokens=400) as gateway:
        yield gateway


def without_ids(response):
    output = [
        {k: v for k, v in i.items() if k not in ("id", "call_id")} for i in response["output"]
    ]
    return output, response["status"], response["usage"]


async def events_for(gateway, **fields):
    body = {"input": ASK, "stream": True} | fields
    events = typed_events(await gateway.post("/v1/responses", json=body))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


async def response_to(gateway, **fields):
    """Get a `/v1/responses` reply, and check that it fits the SDK's types and streams the same."""
    whole = await gateway.post("/v1/responses", json={"input": ASK} | fields)
    assert whole.status_code == 200, whole.text
    events = await events_for(gateway, **fields)
    for event in events:
        EVENT.validate_python(event)
    streamed = events[-1]["response"]
    assert without_ids(streamed) == without_ids(whole.json())
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == streamed["output"]
    for item in done:
        deltas = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
        texts = [part["text"] for part in item.get("content", [])]
        assert ["".join(deltas)] == (texts or [item.get("arguments", item.get("input"))])
    return Response.model_validate(streamed)


@pytest.mark.parametrize("model", ["tensorrt_llm", "vllm", "llmapi"])
@pytest.mark.parametrize("streams_arguments", [False, True])
async def test_the_sdk_completes_a_two_turn_tool_conversation_with_thinking(
    triton, script, model, streams_arguments
):
    flags = {"model": model, "stream_tool_arguments": streams_arguments}
    async with agent_gateway(triton, script, **flags) as gateway:

        async def streamed(items):
            await response_to(gateway, input=items, tools=RESPONSES_TOOLS)
            async with gateway.sdk.responses.stream(
                model=model, input=items, tools=RESPONSES_TOOLS
            ) as s:
                return await s.get_final_response()

        await gateway.says(THINKS_AND_CALLS, chat=WITH_TOOLS)
        first = await streamed(ASK)
        reasoning, _, *calls = first.output
        assert (reasoning.content[0].text, first.output_text) == ("A city.", "Let me see.")
        assert [(call.name, call.arguments) for call in calls] == CALLS

        chat_calls = [{"id": c.call_id, "function": c.to_dict()} for c in calls]
        turn = {"reasoning": "A city.", "content": "Let me see.", "tool_calls": chat_calls}
        in_chat = [*ASK, {"role": "assistant"} | turn]
        in_chat += [{"role": "tool", "tool_call_id": c.call_id, "content": "Fine"} for c in calls]
        await gateway.says("<think>Good.</think>It is fine.", in_chat, WITH_TOOLS)
        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": "Fine"} for c in calls
        ]
        second = await streamed([*ASK, *(item.to_dict() for item in first.output), *results])
    assert (second.output_text, second.status) == ("It is fine.", "completed")


async def test_events_come_in_openais_order_and_fit_open_responses(agent):
    await agent.says(f"<think>So</think>Yes{written('hermes', [('time', {})])}", chat=WITH_TOOLS)
    events = await events_for(agent, tools=RESPONSES_TOOLS, store=True)
    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done"),
        "completed",
    ]
    for event in events[0], events[-1]:
        assert ResponseResource.model_validate(event["response"]).store is True
    assert events[0]["response"]["output"] == []


async def test_the_limit_makes_a_response_incomplete(agent):
    await agent.says(" one two three")
    response = await response_to(agent, max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.output_text, response.output[0].status) == (" one two", "incomplete")


async def test_structured_output_comes_after_the_reasoning(agent):
    thought = "<think>A city.</think>"
    await agent.says(f"{thought}Unguided")
    await agent.says(
        "", after=[thought, "\n\n"], guided_tokens=agent.model.tokenizer.encode(ARGUMENTS)
    )
    text_format = {"type": "json_schema", "name": "a", "schema": WEATHER}
    response = await response_to(agent, text={"format": text_format})
    assert (response.output[0].content[0].text, response.output_text) == ("A city.", ARGUMENTS)


@pytest.mark.parametrize("streams_arguments", [False, True])
async def test_namespace_and_custom_tools_work_and_hosted_ones_are_skipped(
    triton, script, streams_arguments
):
    find = {"type": "function", "name": "find", "description": "Finds."}
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "crm", "description": "Clients.", "tools": [find]},
        {"type": "custom", "name": "patch"},
    ]
    text = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    shown = [
        {"name": "crm__find", "description": "Clients.\n\nFinds."},
        {"name": "patch", "parameters": text},
    ]
    in_chat = {"tools": [{"type": "function", "function": function} for function in shown]}
    calls = [("crm__find", {}), ("patch", {"input": '+ "a"\n'})]
    async with agent_gateway(triton, script, stream_tool_arguments=streams_arguments) as gateway:
        await gateway.says(written("hermes", calls), chat=in_chat)
        found, patched = output = (await response_to(gateway, tools=tools)).output
        assert (found.type, found.namespace, found.name) == ("function_call", "crm", "find")
        assert (patched.type, patched.name, patched.input) == (
            "custom_tool_call",
            "patch",
            '+ "a"\n',
        )

        guided = gateway.model.tokenizer.encode("{}")
        await gateway.says("", chat=in_chat | {"reasoning_effort": "none"}, guided_tokens=guided)
        forcing = {
            "tool_choice": {"type": "function", "name": "find"},
            "reasoning": {"effort": "none"},
        }
        assert (await response_to(gateway, tools=tools, **forcing)).output[0].namespace == "crm"

        chat_calls = [
            {"id": item.call_id, "function": {"name": name, "arguments": arguments}}
            for item, (name, arguments) in zip(output, calls, strict=True)
        ]
        history = [*ASK, {"role": "assistant", "tool_calls": chat_calls}]
        history += [{"role": "tool", "tool_call_id": i.call_id, "content": "Ok"} for i in output]
        await gateway.says("Done", history, in_chat)
        results = [
            {"type": f"{i.type}_output", "call_id": i.call_id, "output": "Ok"} for i in output
        ]
        items = [*ASK, *(item.to_dict() for item in output), *results]
        assert (await response_to(gateway, input=items, tools=tools)).output_text == "Done"


async def test_allowed_tools_are_the_only_ones_shown(agent):
    await agent.says(BOTH["hermes"], chat={"tools": TOOLS[1:]})
    choice = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "function", "name": "time"}],
    }
    response = await response_to(agent, tools=RESPONSES_TOOLS, tool_choice=choice)
    assert [item.name for item in response.output if item.type == "function_call"] == ["time"]


async def test_a_streamed_call_that_breaks_off_is_incomplete(triton, script):
    async with agent_gateway(triton, script, stream_tool_arguments=True) as gateway:
        await gateway.says(BOTH["hermes"], chat=WITH_TOOLS)
        *_, before, last = await events_for(gateway, tools=RESPONSES_TOOLS, stop="rich")
    [call] = last["response"]["output"]
    assert before["type"] == "response.function_call_arguments.delta"
    assert (call["arguments"], call["status"]) == ('{"city": "Zü', "incomplete")


async def test_repeating_a_long_request_does_not_count_as_a_slow_reader(agent):
    await agent.says(" one two three")
    *_, last = await events_for(agent, metadata={"note": "a" * 2**20})
    assert last["type"] == "response.completed"


async def test_an_image_in_a_tools_output_does_not_end_the_conversation(agent):
    result = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image"}]}
    await agent.says("No image", [{"role": "tool", "tool_call_id": "a", "content": NOT_TEXT}])
    assert (await response_to(agent, input=[result])).output_text == "No image"


@pytest.mark.parametrize("fields", [{"input": " one" * 500}, {"max_output_tokens": 399}, {}])
async def test_a_full_context_is_reported_as_each_client_expects(agent, fields):
    await agent.says("", then="fail", error="Prompt length exceeds maximum input length (7)")
    with pytest.raises(openai.BadRequestError) as error:
        await agent.sdk.responses.create(**{"input": ASK} | fields)
    assert error.value.code == "context_length_exceeded"
    events = await events_for(agent, **fields)
    assert [event["type"] for event in events[1:]] == [
        "response.in_progress",
        "error",
        "response.failed",
    ]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("behaviour", "code"), [({"honours_stops": False}, "stop_overrun"), ({}, "backend_error")]
)
async def test_a_failure_in_mid_stream_fails_the_response(agent, behaviour, code):
    # Reasoning is turned off, because only then is the stop string sent to the backend.
    await agent.says(
        "Hi one two three", chat={"reasoning_effort": "none"}, then="fail", **behaviour
    )
    fields = {"reasoning": {"effort": "none"}, "stop": [" two"] if behaviour else []}
    *_, before, error, failed = map(EVENT.validate_python, await events_for(agent, **fields))
    assert (before.type, error.code) == ("response.output_text.delta", code)
    assert (failed.response.status, failed.response.error.code) == ("failed", "server_error")
    assert failed.response.output[0].status == "incomplete"
    with pytest.raises(openai.APIError) as raised:
        async for _ in await agent.sdk.responses.create(input=ASK, stream=True, extra_body=fields):
            pass
    assert raised.value.code == code


async def test_any_other_error_before_the_first_token_has_its_status(agent):
    await agent.says("", then="fail")
    reply = await agent.post("/v1/responses", json={"input": ASK, "stream": True})
    assert (reply.status_code, reply.json()["error"]["code"]) == (502, "backend_error")


async def test_a_silent_stream_is_kept_alive_by_events(agent, monkeypatch):
    monkeypatch.setattr("gateway.api.common.streamed_reply.KEEP_ALIVE_AFTER_S", 0.05)
    played, kinds = await agent.says("Hi", gate_at=0), []
    async with agent.sdk.responses.stream(model="tensorrt_llm", input=ASK) as stream:
        async for event in stream:
            kinds.append(event.type)
            if kinds.count("response.in_progress") == 3:
                played.open_gate()
        assert (await stream.get_final_response()).output_text == "Hi"
    assert kinds[:4] == ["response.created", *["response.in_progress"] * 3]


async def test_a_client_that_leaves_stops_the_generation(agent):
    played = await agent.says(" one two", gate_at=1)
    async with agent.stream("POST", "/v1/responses", json={"input": ASK, "stream": True}):
        await eventually(played.journal)
    assert await played.ended() in ("stopped", "cancelled")


async def test_of_references_to_items_that_are_not_stored_only_our_reasoning_is_skipped(agent):
    await agent.says("<think>Hm</think>Yes")
    reasoning, message = (await response_to(agent, store=False)).output
    for item, status in (reasoning, 200), (message, 400):
        items = [*ASK, {"type": "item_reference", "id": item.id}]
        assert (await agent.post("/v1/responses", json={"input": items})).status_code == status


CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
CLASH = [{"type": "function", "name": "a__b"}]
CLASH += [{"type": "namespace", "name": "a", "tools": [{"type": "function", "name": "b"}]}]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_not_found"),
        ({"previous_response_id": "resp_1"}, "Send the whole conversation in input"),
        ({"conversation": {"id": "conv_1"}}, "conversation is not supported"),
        ({"background": True}, "background is not supported"),
        ({"input": [{"type": "item_reference", "id": "rs_1"}]}, "input[0] is an item_reference"),
        ({"input": [{"id": "msg_1"}]}, "input[0] is an item_reference"),
        ({"input": None}, "input is required"),
        ({"input": []}, "input has no message"),
        ({"input": 5}, "input must be"),
        ({"input": [{"type": "other"}]}, "input[0] has the type 'other'"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
        ({"input": [CALL | {"name": None}]}, "input[0].name"),
        ({"input": [{"type": "configuration_update", "tools": {"add": 1}}]}, "input[0].tools.add"),
        ({"messages": ASK}, "messages is called input"),
        ({"response_format": {"type": "json_object"}}, "text.format"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"reasoning": {"effort": 3}}, "reasoning.effort"),
        ({"tools": TOOLS}, "tools[0] must be"),
        ({"tools": [{"type": "namespace", "name": "a" * 300}]}, "tools[0].name"),
        ({"tools": CLASH}, "tools[1].tools[0] and another tool"),
        ({"tool_choice": {"type": "web_search"}}, "A hosted tool cannot be chosen"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"tool_choice": "required", "tools": [{"type": "web_search"}]}, "skips hosted tools"),
        ({"max_output_tokens": 400}, "Ask for at most"),
        ({"top_logprobs": 3}, "top_logprobs"),
    ],
)
async def test_bad_input_is_refused_by_name(agent, fields, named):
    reply = await agent.post("/v1/responses", json={"input": "Hi", "stream": True} | fields)
    assert reply.status_code == 400
    assert named in json.dumps(reply.json()["error"])


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "(Old)(New)"),
        ({"reasoning": {"context": "current_turn"}}, "(New)"),
        ({"text": {"verbosity": "low"}}, "(Old)(New)low"),
    ],
)
async def test_verbosity_and_the_reasoning_context_reach_the_prompt(
    triton, script, tmp_path, fields, prompt
):
    thoughts = "{% for m in messages if m.reasoning %}({{ m.reasoning }}){% endfor %}"
    users = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    (tmp_path / "chat.jinja").write_text(users + thoughts + "{{ verbosity }}")
    items = [
        item
        for text in ("Old", "New")
        for item in ({"role": "user", "content": "Q"}, {"type": "reasoning", "content": text})
    ]
    script("Right", prompt=f"QQ{prompt}")
    async with running_gateway(triton.address, chat_template=tmp_path / "chat.jinja") as gateway:
        reply = await gateway.post("/v1/responses", json={"input": items} | fields)
    assert reply.json()["output"][0]["content"][0]["text"] == "Right"


@pytest.mark.parametrize(
    ("route", "field"), [("/v1/responses", "input"), ("/v1/messages", "messages")]
)
async def test_include_reasoning_false_leaves_it_out(triton, script, route, field):
    async with agent_gateway(triton, script) as gateway:
        await gateway.says("<think>Secret</think>Yes")
        reply = await gateway.post(route, json={field: ASK, "include_reasoning": False})
    assert ('"Yes"' in reply.text, "Secret" in reply.text) == (True, False)
