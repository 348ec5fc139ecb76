"""What today's agents send is taken, and their reasoning comes back to the model."""

import json

import agents
import pytest

from gateway.chat.prompt.images import NOT_TEXT
from tests.chat.families import TEMPLATE, TOOLS, written
from tests.support.agents import ASK, MESSAGES_TOOLS, RESPONSES_TOOLS, agent_gateway, typed_events
from tests.support.teams import as_team, key

pytestmark = pytest.mark.slow

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
THINKS_AND_CALLS = "<think>A city.</think>Let me see." + written("hermes", [("time", {})])


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    file = tmp_path_factory.mktemp("template") / "with_reasoning.jinja"
    source = TEMPLATE.replace("message.content + ''", "message.reasoning ~ message.content")
    file.write_text("{{ reasoning_effort }}" + source)
    return file


@pytest.fixture(scope="module")
async def agent(triton, repository, template):
    flags = {"chat_template": template, "stream_tool_arguments": True}
    async with agent_gateway(triton, repository.script, **flags) as gateway:
        yield gateway


@pytest.fixture
def prompt_of(agent, monkeypatch):
    """Gives the prompt that a body for Responses or Messages makes, by way of a counting route."""
    prompts, chat = [], type(agent.model.chat)
    real = chat.prompt
    monkeypatch.setattr(chat, "prompt", lambda *given: prompts.append(real(*given)) or prompts[-1])

    async def prompt_of(**body):
        route = f"{RESPONSES}/input_tokens" if "input" in body else f"{MESSAGES}/count_tokens"
        reply = await agent.post(route, json=body)
        assert reply.is_success, reply.text
        return prompts[-1]

    return prompt_of


def text(words):
    return {"type": "text", "text": words}


def tools_in(prompt):
    listed = json.loads(prompt.partition("Tools: ")[2].partition("<|im_end|>")[0])
    return [tool["function"]["name"] for tool in listed]


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_agents_sdk_sends_reasoning_back_on_chat(agent, streamed):
    def time() -> str:
        """Tells the time."""
        return "Noon"

    tool, name = agents.function_tool(time), agent.model.names[0]
    schema = {"name": "time", "description": tool.description}
    schema |= {"parameters": tool.params_json_schema, "strict": True}
    listed = {"tools": [{"type": "function", "function": schema}]}
    await agent.says(THINKS_AND_CALLS, chat=listed)
    real_post = agent.sdk.chat.completions.create

    async def create(**body):
        if len(body["messages"]) > 1:
            assert body["messages"][1]["reasoning"] == "A city."
            await agent.says("It is noon.", body["messages"], listed)
        return await real_post(**body)

    client = agent.sdk.copy()
    client.chat.completions.create = create
    runner = agents.Agent("a", tools=[tool], model=agents.OpenAIChatCompletionsModel(name, client))
    config = agents.RunConfig(tracing_disabled=True)
    if streamed:
        result = agents.Runner.run_streamed(runner, ASK, run_config=config)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(runner, ASK, run_config=config)
    assert result.final_output == "It is noon."


async def test_other_clients_get_reasoning_under_both_names(agent):
    await agent.says("<think>A big city.</think>Fine")
    request = {"model": agent.model.names[0], "messages": ASK}
    whole = (await agent.sdk.chat.completions.create(**request)).choices[0].message
    chunks = await agent.sdk.chat.completions.create(**request, stream=True)
    deltas = [chunk.choices[0].delta async for chunk in chunks]
    for name in ("reasoning", "reasoning_content"):
        assert (
            getattr(whole, name) == "".join(getattr(d, name, "") for d in deltas) == "A big city."
        )


async def test_an_item_reference_stands_for_an_item_that_was_made_for_the_same_key(
    triton, script, template
):
    keys = [key("a"), key("b")]
    async with agent_gateway(triton, script, chat_template=template, keys=keys) as gateway:
        gateway.headers["authorization"] = "Bearer a-secret"
        await gateway.says("<think>A city.</think>Fine")

        async def counted(client, items):
            reply = await client.post(f"{RESPONSES}/input_tokens", json={"input": [*ASK, *items]})
            return reply.json().get("input_tokens") or reply.json()["error"]["message"]

        async def reply(**fields):
            items = (await gateway.post(RESPONSES, json={"input": ASK} | fields)).json()["output"]
            return items, [{"type": "item_reference", "id": item["id"]} for item in items]

        items, references = await reply()
        assert await counted(gateway, references) == await counted(gateway, items)
        assert await counted(gateway, references) > await counted(gateway, items[1:])
        async with as_team(gateway, "b") as other:
            assert "does not have" in await counted(other, references)
        (thought, answer), references = await reply(store=False)
        assert "does not have" in await counted(gateway, references)
        del thought["content"]  # The Vercel AI SDK then sends only its encrypted_content.
        assert await counted(gateway, [thought, answer]) == await counted(gateway, items)


async def test_messages_may_change_the_tools_and_the_effort(prompt_of):
    def change(kind, **tool):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference"} | tool}

    new = change("addition", type="tool_definition", definition={"name": "new", "input_schema": {}})
    removals = [change("removal", name=name) for name in ("weather", "time")]
    messages = [
        *ASK,
        {"role": "system", "content": [*removals, new]},
        {"role": "system", "content": [change("addition", name="time"), text("Soon")]},
        {"role": "system", "output_config": {"effort": "low"}},
    ]
    prompt = await prompt_of(messages=messages, tools=MESSAGES_TOOLS)
    assert (tools_in(prompt), prompt[:3], "Soon" in prompt) == (["time", "new"], "low", True)


async def test_a_system_message_is_shown_until_it_is_cleared(prompt_of):
    note = {"role": "system", "content": "Soon", "clear_at": "next_user_message"}
    assert "Soon" in await prompt_of(messages=[*ASK, note])
    assert "Soon" not in await prompt_of(messages=[*ASK, note, *ASK])


@pytest.mark.parametrize("in_result", [False, True])
async def test_the_text_of_every_kind_of_block_is_shown(prompt_of, in_result):
    blocks = [
        {"type": "document", "title": "w1", "source": {"type": "text", "data": "w2"}},
        {"type": "document", "context": "w3", "source": {"type": "content", "content": "w4"}},
        {"type": "search_result", "source": "w5", "title": "w6", "content": [text("w7")]},
        {"type": "browser_state", "tabs": [{"url": "w8"}]},
    ]
    content = [{"type": "tool_result", "tool_use_id": "a", "content": blocks}]
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "w9"}]}
    prompt = await prompt_of(
        messages=[summary, {"role": "user", "content": content if in_result else blocks}]
    )
    assert [n for n in range(1, 10) if f"w{n}" not in prompt] == []


async def test_a_configuration_update_changes_the_tools_and_the_effort(prompt_of):
    def update(**changes):
        return {"type": "configuration_update"} | changes

    weather, new = ({"type": "function", "name": name} for name in ("weather", "new"))
    items = [*ASK, update(reasoning={"effort": "low"}, tools={"remove": [weather], "add": [new]})]
    prompt = await prompt_of(input=items, tools=RESPONSES_TOOLS, reasoning={"effort": "high"})
    assert (tools_in(prompt), prompt[:3]) == (["time", "new"], "low")
    items.append(update(tools={"replace": [{"reference": weather}]}))
    assert tools_in(await prompt_of(input=items, tools=RESPONSES_TOOLS)) == ["weather"]


async def test_a_result_with_no_call_or_with_audio_does_not_end_the_conversation(agent, prompt_of):
    output = [{"type": "input_text", "text": "Ping"}, {"type": "input_audio", "file_id": "a"}]
    item = {"type": "function_call_output", "name": "cron", "output": output}
    assert f"user\nResult of cron:\nPing\n{NOT_TEXT}" in await prompt_of(input=[*ASK, item])
    result = {"role": "tool", "content": [{"type": "file", "file": {}}]}
    assert NOT_TEXT in (await agent.post("/tokenize", json={"messages": [result]})).json()["prompt"]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_request_can_warm_the_cache_without_a_reply(agent, streamed):
    await agent.says("Fine weather")

    async def post(route, **body):
        reply = await agent.post(route, json=body | {"stream": streamed})
        return typed_events(reply) if streamed else [reply.json()]

    events = await post(MESSAGES, messages=ASK, max_tokens=0)
    last = events[-2] | events[-2]["delta"] if streamed else events[0]
    assert (last["stop_reason"], last["usage"]["output_tokens"]) == ("max_tokens", 0)
    assert "Fine" not in str(events)
    [*_, last] = await post(RESPONSES, input=ASK, prompt_cache_options={"prewarm": True})
    last = last.get("response", last)
    assert (last["status"], last["output"], last["usage"]["output_tokens"]) == ("completed", [], 0)


async def test_chat_takes_custom_tools_and_allowed_tools(agent):
    custom = {"type": "custom", "custom": {"name": "patch", "format": {"type": "text"}}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [custom]}}
    fields = {"tools": [*TOOLS, custom], "tool_choice": allowed}
    await agent.says(written("hermes", [("patch", {"input": "a\nb"})]), chat=fields)
    request = {"model": agent.model.names[0], "messages": ASK} | fields
    message = (await agent.sdk.chat.completions.create(**request)).choices[0].message
    chunks = await agent.sdk.chat.completions.create(**request, stream=True)
    [streamed] = [call async for c in chunks for call in c.choices[0].delta.tool_calls or []]
    [call], expected = message.tool_calls, {"name": "patch", "input": "a\nb"}
    assert call.custom.model_dump() == streamed.custom == expected
    history = [*ASK, message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": ""}]
    prompt = (await agent.post("/tokenize", json=fields | {"messages": history})).json()["prompt"]
    assert (tools_in(prompt), r'patch {"input": "a\nb"}' in prompt) == (["patch"], True)


async def test_a_websocket_offer_gets_the_status_on_which_codex_falls_back(agent):
    offer = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-key": "YQ=="}
    statuses = [(await agent.get(RESPONSES, headers=h)).status_code for h in (offer, {})]
    assert statuses == [426, 405]
