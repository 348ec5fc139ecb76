"""Faulty tool calls are generated again under their schemas, and reasoning keeps to its budget."""

import asyncio

import pytest

from tests.chat.families import ARGUMENTS, BOTH, CALLS, SPECIAL_TOKENS, TOOLS, agent_folder, written
from tests.generation.test_staged import ASK, FORMAT, chat_with  # noqa: F401

pytestmark = pytest.mark.slow

LEAD, TIME = '<tool_call>\n{"name": "weather", "arguments":', written("hermes", [("time", {})])
MALFORMED = LEAD + ' {"city": Zürich}}\n</tool_call>'
MISFIT = written("hermes", [("weather", {"town": "Bern"})])


@pytest.fixture
def chat(chat_with):  # noqa: F811
    return lambda fields=None, **flags: chat_with({"tools": TOOLS} | (fields or {}), **flags)


@pytest.mark.parametrize("model", ["tensorrt_llm", "vllm"])
@pytest.mark.parametrize(
    ("parser", "faulty", "lead"),
    [
        ("hermes", MALFORMED, LEAD),
        ("hermes", MISFIT, LEAD),
        ("hermes", LEAD + ' {"city": "Zü', LEAD),
        ("hermes", LEAD.replace(",", "") + " {}}</tool_call>", LEAD),
        ("glm", "<tool_call>weather<arg_key>city<arg_value>A</tool_call>", "<tool_call>weather"),
    ],
)
async def test_a_faulty_call_is_repaired_and_keeps_its_place(chat, model, parser, faulty, lead):
    text = f"So.{faulty}{written(parser, [('time', {})])}"
    async with chat(tool_parser=parser, model=model) as it:
        it.says(text)
        again = it.says(ARGUMENTS, after=["So." + lead])
        before = await it.gateway.metric("repaired_calls_total")
        assert (await it.reply())[1:4] == ("So.", CALLS, "tool_calls")
        assert "maxLength" in str(await again.received())
        assert await it.gateway.metric("repaired_calls_total") == before + 2


async def test_a_valid_call_is_sent_while_the_reply_goes_on_and_costs_no_second_request(chat):
    async with chat() as it:
        first = written("hermes", [("weather", {"city": "Bern"})])
        script = it.says(f"{first}\n{TIME}", gate_at=it.count(first) + 3)
        names = []
        async with asyncio.timeout(60):
            async for chunk in await it.create(stream=True):
                for call in chunk.choices[0].delta.tool_calls or []:
                    names.append(call.function.name)
                    script.open_gate()
    assert (names, len({entry["id"] for entry in script.journal()})) == (["weather", "time"], 1)


@pytest.mark.parametrize("cause", ["no guides", "no grammar", "misfit", "no tokens left"])
async def test_a_call_that_cannot_be_repaired_comes_back_as_it_was(chat, cause):
    schema = {"required": ["city"], "properties": {"city": {"$ref": "#/nowhere"}}}
    unusable = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    fields = {"tools": unusable} if cause == "no grammar" else {}
    async with chat(fields, model="llmapi" if cause == "no guides" else "tensorrt_llm") as it:
        it.says('{"city": 5}', after=[LEAD])
        for text, expected in [
            (MALFORMED, (MALFORMED, [], "stop")),
            (MISFIT, (None, [("weather", '{"town": "Bern"}')], "tool_calls")),
        ]:
            it.says(text)
            it.fields["max_tokens"] = it.count(text) + (2 if cause == "no tokens left" else 99)
            assert (await it.reply())[1:4] == expected


@pytest.mark.parametrize(
    ("fields", "flags"),
    [({"stop": "}}"}, {}), ({"max_tokens": 22}, {}), ({}, {"stream_tool_arguments": True})],
)
async def test_a_call_that_was_cut_off_or_already_streamed_is_never_repaired(chat, fields, flags):
    async with chat(fields, **flags) as it:
        it.says(MALFORMED)
        again = it.says(ARGUMENTS, after=[LEAD])
        chunks = [chunk async for chunk in await it.create(stream=True)]
    assert (chunks[-1].choices[0].finish_reason in ("stop", "length"), again.journal()) == (
        True,
        [],
    )


async def test_a_repaired_call_is_the_only_one_if_parallel_calls_are_off(chat):
    async with chat({"parallel_tool_calls": False}) as it:
        it.says(MALFORMED + TIME)
        it.says(ARGUMENTS, after=[LEAD])
        assert (await it.reply())[1:3] == (None, CALLS[:1])


async def test_a_malformed_call_is_repaired_beside_a_response_format_too(chat):
    async with chat(FORMAT | {"reasoning_effort": "none"}) as it:
        it.says(MALFORMED)
        it.says(ARGUMENTS, after=[LEAD])
        assert (await it.reply())[1:4] == (None, CALLS[:1], "tool_calls")


async def test_a_call_to_an_unlisted_tool_is_returned_on_every_api(chat):
    async with chat() as it:
        it.says(BOTH["hermes"].replace("weather", "whether"))
        assert [name for name, _ in (await it.reply())[2]] == ["whether", "time"]
        tools = [{"type": "function"} | tool["function"] for tool in TOOLS]
        for stream in (False, True):
            body = {"input": ASK, "tools": tools, "stream": stream}
            assert '"whether"' in (await it.gateway.post("/v1/responses", json=body)).text


async def test_a_model_that_reasons_again_past_its_budget_is_stopped_again(chat):
    async with chat({"tools": [], "thinking_token_budget": 4}) as it:
        it.says("<think> one two three")
        closed = ["<think> one\n</think>\n\n"]
        it.says("<think> four five six", after=closed)
        it.says("Fine", after=[*closed, "<think>\n</think>\n\n"])
        assert (await it.reply())[:4] == (" one", "Fine", [], "stop")


async def test_so_is_one_that_reasons_in_the_middle_of_its_answer(chat):
    flags = {"reasoning_parser": "gemma4", "tokenizer": agent_folder(*SPECIAL_TOKENS["gemma4"])}
    async with chat({"tools": [], "thinking_token_budget": 0}, **flags) as it:
        closed = "<|channel>thought\n\n<channel|>"
        it.says("So<|channel>thought\nHm hm", after=[closed])
        it.says(" yes", after=[closed, "So", closed])
        assert (await it.reply())[:4] == ("", "So yes", [], "stop")
