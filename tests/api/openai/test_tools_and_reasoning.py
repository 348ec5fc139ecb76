import json
import re

import jsonschema
import openai
import pytest

from tests.chat.families import BOTH, CALLS, TEMPLATE, TOOLS, agent_folder
from tests.chat.test_parsers import model_for
from tests.support.gateway import running_gateway

pytestmark = pytest.mark.slow

ASK = [{"role": "user", "content": "What is the weather in Paris?"}]


async def answer_with(gateway, script, text, messages, honours_stops=True, **fields):
    put = (await gateway.post("/tokenize", json={"messages": messages} | fields)).json()
    vocab = model_for("hermes").tokenizer
    tokens = vocab.encode(text)
    pieces = [vocab.piece(i).hex() for i in tokens]
    script(tokens, prompt=put["prompt"], pieces=pieces, special_ids=sorted(vocab.special_ids))
    return script(tokens, prompt=put["ids"], pieces=pieces, honours_stops=honours_stops), put[
        "prompt"
    ]


@pytest.mark.parametrize(
    ("parser", "model"),
    [*((parser, "tensorrt_llm") for parser in BOTH), ("mistral", "vllm"), ("hermes", "llmapi")],
)
async def test_the_sdk_completes_a_two_turn_tool_conversation(triton, script, parser, model):
    async with running_gateway(
        triton.address, model=model, tokenizer=agent_folder(), tool_parser=parser
    ) as gateway:
        chat, request = gateway.sdk.chat.completions, {"model": model, "tools": TOOLS}
        await answer_with(gateway, script, BOTH[parser], ASK, tools=TOOLS)
        async with chat.stream(**request, messages=ASK) as stream:
            streamed = await stream.get_final_completion()
        for [choice] in streamed.choices, (await chat.create(**request, messages=ASK)).choices:
            calls = choice.message.tool_calls
            assert [(call.function.name, call.function.arguments) for call in calls] == CALLS
            assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)

        calls[0].id = "call_from_another_server"
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Fine"} for call in calls]
        history = [*ASK, choice.message.to_dict(), *results]
        _, prompt = await answer_with(gateway, script, "It is fine.", history, tools=TOOLS)
        first_id = re.search(rf"(\w+): weather {CALLS[0][1]}", prompt)[1]
        assert f"for {first_id}<" in prompt
        [last] = (await chat.create(**request, messages=history)).choices
        assert (last.message.content, last.finish_reason) == ("It is fine.", "stop")


@pytest.mark.parametrize("model", ["tensorrt_llm", "vllm"])
@pytest.mark.parametrize("opened", [False, True])
async def test_a_reply_ends_only_at_the_stop_in_its_answer(triton, script, model, opened):
    thinking = "<think>" * (not opened) + "I act.\nObservation: none</think>"
    fields = {"chat_template_kwargs": {"opened": opened}}
    async with running_gateway(
        triton.address, model=model, tokenizer=agent_folder(), reasoning_parser="think"
    ) as gateway:
        await answer_with(gateway, script, f"{thinking} Act.\nObservation: x", ASK, **fields)
        reply = await gateway.sdk.chat.completions.create(
            model=model, messages=ASK, stop="\nObservation", extra_body=fields
        )
    [choice] = reply.choices
    assert (choice.message.reasoning_content, choice.message.content) == (
        "I act.\nObservation: none",
        "Act.",
    )
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(
        model_for("hermes").tokenizer.encode(thinking)
    )


async def test_an_errors_text_has_nothing_in_place_of_a_marker(triton, script):
    async with running_gateway(
        triton.address, tokenizer=agent_folder(), tool_parser="mistral", reasoning_parser="none"
    ) as gateway:
        await answer_with(gateway, script, "Hi[TOOL_CALLS] one two three", ASK, False, tools=TOOLS)
        with pytest.raises(openai.InternalServerError) as error:
            await gateway.sdk.chat.completions.create(
                model="tensorrt_llm", messages=ASK, tools=TOOLS, stop=" two"
            )
    assert (error.value.code, error.value.body["generated_text"]) == ("stop_overrun", "Hi one")


async def test_a_forced_choice_gives_arguments_that_fit_on_the_real_model(demo, tmp_path):
    (tmp_path / "tools.jinja").write_text(TEMPLATE)
    unit = {
        "type": "object",
        "properties": {"unit": {"$ref": "#/$defs/u"}},
        "required": ["unit"],
        "$defs": {"u": {"enum": ["C", "F"]}},
    }
    tools = [TOOLS[0], {"type": "function", "function": {"name": "set_unit", "parameters": unit}}]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    address = re.search(r"Triton: +(\S+)", demo.output)[1]
    async with running_gateway(
        address, model="cpu_llm", chat_template=tmp_path / "tools.jinja"
    ) as gateway:
        for choice in (
            *({"type": "function", "function": {"name": name}} for name in schemas),
            "required",
        ):
            reply = await gateway.sdk.chat.completions.create(
                model="cpu_llm",
                messages=ASK,
                tools=tools,
                tool_choice=choice,
                parallel_tool_calls=False,
                seed=1,
            )
            [call] = reply.choices[0].message.tool_calls
            assert choice == "required" or call.function.name == choice["function"]["name"]
            jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])


async def test_a_forced_tool_may_require_an_argument_that_it_does_not_describe(triton, script):
    parameters = {"properties": {"port": {"type": "string"}}, "required": ["port", "day"]}
    tools = [{"type": "function", "function": {"name": "moor", "parameters": parameters}}]
    arguments, forced = '{"port": "Oban", "day": 1}', {"function": {"name": "moor"}}
    async with running_gateway(triton.address, tokenizer=agent_folder()) as gateway:
        await answer_with(gateway, script, arguments, ASK, tools=tools)
        body = {"messages": ASK, "tools": tools, "tool_choice": forced}
        [choice] = (await gateway.post("/v1/chat/completions", json=body)).json()["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == arguments
